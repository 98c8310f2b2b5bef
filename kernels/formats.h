// How weights and activations lie in memory. Every instruction set reads the same formats.
//
// A matrix is a run of panels. A panel holds 16 outputs side by side, so that a vector's lanes are
// outputs and no product ends in a sum across lanes.
//
//   float32, bfloat16   [input][16 outputs]
//   int8                [group][16 scales, bfloat16], then [group][quad][16 outputs][4 inputs]
//
// In int8, each group of 64 inputs has one scale, and a quad is 4 neighbouring inputs, which one
// dot-product instruction takes together. Weights and activations both go through a Hadamard
// transform first. That leaves their products as they were, but spreads an outlier over
// its whole group, so that it no longer sets a scale that rounds its neighbours to zero.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paceline {

// Part of the name of cached weights. Raise it with any change to their layout.
constexpr int kFormatVersion = 2;

constexpr int kWidth = 16;  // outputs in a panel, positions in a cache block, lanes in `Floats`
constexpr int kGroup = 64;
constexpr int kQuad = 4;
constexpr int kQuadBytes = kWidth * kQuad;
constexpr int kCacheLine = 64;

struct Half {
  uint16_t bits;
};

struct Bfloat {
  uint16_t bits;
};

enum class Format { kInt8, kBfloat16, kFloat32 };

struct Matrix {
  Format format;
  int inputs;  // a multiple of kGroup; the padding holds zeros
  int panels;
  const std::byte* data;
};

// CPUs without a dot-product instruction are 1.5 times as fast if they accumulate in 16 bits. One
// 16-bit lane accumulates a chain of 16 products: the first or the second pair from each of 8
// quads. By Cauchy-Schwarz that sum is at most the L2 norm of its activations times that of its
// weights, so the scales keep those norms below the two limits here, and the sum cannot overflow.
// Rounding 16 values to integers can add 2 to a norm.
constexpr int kChainQuads = 8;
constexpr int kMaxActivationNorm = 153;
constexpr int kMaxWeightNorm = 209;
static_assert((kMaxActivationNorm + 2) * (kMaxWeightNorm + 2) <= INT16_MAX);

// x86 multiplies unsigned bytes by signed ones, so weights are stored with 128 added. That makes
// a product too large by 128 times the activations' sum, so accumulators start at minus that much:
// the offsets below.
constexpr int kWeightBias = 128;

struct QuantizedGroup {
  int8_t values[kGroup];
  uint16_t chain_offsets[2][2];  // [half of the group][pair], modulo 2^16
  int32_t offset;                // for the whole group
  float scale;
};

// These are static because files built for different CPUs must not share a copy.

static constexpr int divide_up(int size, int unit) { return (size + unit - 1) / unit; }
static constexpr int round_up(int size, int unit) { return divide_up(size, unit) * unit; }

static constexpr size_t scale_bytes(int inputs) {
  return round_up(inputs / kGroup * kWidth * sizeof(Bfloat), kCacheLine);
}

static constexpr size_t panel_bytes(Format format, int inputs) {
  const size_t weights = size_t{kWidth} * inputs;
  if (format == Format::kInt8) return scale_bytes(inputs) + weights;
  return weights * (format == Format::kBfloat16 ? sizeof(Bfloat) : sizeof(float));
}

// One row of activations, in the form that a product with a matrix of this format reads.
static constexpr size_t operand_bytes(Format format, int inputs) {
  return format == Format::kInt8 ? inputs / kGroup * sizeof(QuantizedGroup)
                                 : inputs * sizeof(float);
}

}  // namespace paceline
