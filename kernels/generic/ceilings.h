// Loops that do one thing as fast as the CPU can, to judge the real kernels against.
#pragma once

#include "vector.h"

namespace paceline {
namespace {

// It reads two streams at once, as multiply_one_tile does.
int only_read(const std::byte* data, size_t bytes) {
  IntVector seen{};
  for (size_t i = 0, half = bytes / 2; i + kCacheLine <= half; i += kCacheLine) {
    seen ^= read<IntVector>(data + i) ^ read<IntVector>(data + half + i);
  }
  return seen[0];
}

// The innermost step of the int8 product, with no loads, scales or widening around it.
int only_multiply(int64_t multiply_adds) {
  constexpr int kAccumulators = 12;
  const QuantizedGroup zeros{};
  const IntVector unknown = opaque(IntVector{});
  const Int8::Weights weights = Int8::load(reinterpret_cast<const std::byte*>(&unknown));
  Int8::Sums sums[kAccumulators];
  for (Int8::Sums& sum : sums) sum = Int8::begin(zeros, 0);
  IntVector quad{};
  for (int64_t done = 0; done < multiply_adds; done += kAccumulators * kLanes * kQuad) {
    PACELINE_UNROLL
    for (int i = 0; i < kAccumulators; ++i) {
      quad = opaque(quad);
      sums[i] = Int8::add(sums[i], weights, quad);
    }
  }
  IntVector total{};
  for (Int8::Sums sum : sums) total += Int8::end(sum);
  return total[0];
}

}  // namespace
}  // namespace paceline
