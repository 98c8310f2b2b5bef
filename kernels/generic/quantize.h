// Puts weights and activations into the formats of formats.h. Nothing here fuses a multiply with
// an add, so packed weights come out the same on every CPU and one cached file serves them all.
#pragma once

#include "floats.h"

namespace paceline {
namespace {

struct Group {
  Floats a, b, c, d;
};

template <int kDistance>
PACELINE_INLINE Floats butterfly(Floats x) {
  // Multiplying by 1 or -1 is exact, so here it makes no difference whether the add is fused.
  const Floats signs = by_lane([](int i) { return i & kDistance ? -1 : 1; });
  return multiply_add(x, signs, swap<kDistance>(x));
}

// The Hadamard transform, unscaled: a product of two such groups is kGroup times too large.
PACELINE_INLINE Group load_rotated(const float* from) {
  const auto within = [&](int i) PACELINE_LAMBDA {
    return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(from + i * kWidth)))));
  };
  const Floats a = within(0), b = within(1), c = within(2), d = within(3);
  return {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
}

// Given the two vectors of half a group, added, each lane gets the sum over its strand.
PACELINE_INLINE Floats strand_sums(Floats x) {
  x = x + swap<8>(x);
  x = x + swap<4>(x);
  return x + swap<1>(x);
}

// The least scale at which `peaks` fit in a byte and no strand is longer than `length`.
PACELINE_INLINE float least_scale(const Group& x, Floats peaks, int length) {
  const Floats squares =
      greater(strand_sums(x.a * x.a + x.b * x.b), strand_sums(x.c * x.c + x.d * x.d));
  const Floats limits =
      greater(squares * repeat(1.0f / (length * length)), peaks * peaks * repeat(1.0f / 127 / 127));
  return greater(__builtin_sqrtf(maximum_of(limits)), 1e-18f);  // below this, squares underflow
}

template <class Measure>
PACELINE_INLINE Floats largest(const Group& x, Measure measure) {
  return greater(greater(measure(x.a), measure(x.b)), greater(measure(x.c), measure(x.d)));
}

// Stores x / scale, rounded, and returns the same as floats.
PACELINE_INLINE Group round_to_bytes(const Group& x, float scale, int8_t* bytes) {
  const Floats inverse = repeat(1 / scale);
  float rounded[kGroup];
  const auto round = [&](Floats values, int i) PACELINE_LAMBDA {
    values = values * inverse + repeat(kRounder);
    store(rounded + i * kWidth, values);
    return values - repeat(kRounder);
  };
  const Group whole{round(x.a, 0), round(x.b, 1), round(x.c, 2), round(x.d, 3)};
  for (int i = 0; i < kGroup; ++i) bytes[i] = static_cast<int8_t>(read<uint32_t>(rounded + i));
  return whole;
}

PACELINE_INLINE void quantize_activations(const float* values, QuantizedGroup& out) {
  const Group x = load_rotated(values);
  // AVX2 saturates each pair of products, so the sum of a pair has to fit in a byte as well.
  const Floats peaks = largest(
      x, [](Floats v) PACELINE_LAMBDA { return greater(magnitude(v), magnitude(v + swap<1>(v))); });
  const float scale = least_scale(x, peaks, kActivationLength);
  const Group whole = round_to_bytes(x, scale, out.values);
  const Floats halves[2] = {strand_sums(whole.a + whole.b), strand_sums(whole.c + whole.d)};
  int32_t total = 0;
  for (int half = 0; half < 2; ++half) {
    const IntVector offsets =
        __builtin_convertvector(halves[half].part[0] * float{-kWeightBias}, IntVector);
    for (int pair = 0; pair < 2; ++pair) {
      out.strand_offsets[half][pair] = static_cast<uint16_t>(offsets[2 * pair]);
      total += offsets[2 * pair];
    }
  }
  out.offset = total;
  out.scale = scale / kGroup;
}

void encode(Format format, const float* row, int inputs, std::byte* operand) {
  if (format != Format::kInt8) {
    __builtin_memcpy(operand, row, inputs * sizeof(float));
    return;
  }
  auto* groups = reinterpret_cast<QuantizedGroup*>(operand);
  for (int g = 0; g < inputs / kGroup; ++g) quantize_activations(row + g * kGroup, groups[g]);
}

// Writes one output's share of a group: a scale, and four bytes in each quad.
void quantize_weights(const float* values, Bfloat& scale, std::byte* quads) {
  const Group x = load_rotated(values);
  const Floats peaks = largest(x, [](Floats v) PACELINE_LAMBDA { return magnitude(v); });
  const float least = least_scale(x, peaks, kWeightLength);
  const uint32_t rounded_up = (read<uint32_t>(&least) + 0xffff) & 0xffff0000;
  scale.bits = rounded_up >> 16;
  int8_t bytes[kGroup];
  round_to_bytes(x, read<float>(&rounded_up), bytes);
  for (int q = 0; q < kGroup / kQuad; ++q) {
    write(quads + q * kQuadBytes, read<uint32_t>(bytes + q * kQuad) ^ (kWeightBias * 0x01010101u));
  }
}

void pack(Format format, const float* rows, int inputs, std::byte* panel) {
  __builtin_memset(panel, 0, panel_bytes(format, inputs));
  for (int output = 0; output < kWidth; ++output) {
    const float* row = rows + size_t{1} * output * inputs;
    if (format == Format::kInt8) {
      auto* scales = reinterpret_cast<Bfloat*>(panel) + output;
      std::byte* quads = panel + scale_bytes(inputs) + output * kQuad;
      for (int i = 0; i < inputs; i += kGroup) {
        quantize_weights(row + i, scales[i / kGroup * kWidth], quads + i * kWidth);
      }
    } else if (format == Format::kBfloat16) {  // only for weights that were bfloat16, so exact
      auto* column = reinterpret_cast<Bfloat*>(panel) + output;
      for (int i = 0; i < inputs; ++i) column[i * kWidth].bits = read<uint32_t>(row + i) >> 16;
    } else {
      auto* column = reinterpret_cast<float*>(panel) + output;
      for (int i = 0; i < inputs; ++i) column[i * kWidth] = row[i];
    }
  }
}

}  // namespace
}  // namespace paceline
