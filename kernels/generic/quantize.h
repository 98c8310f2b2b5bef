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
  return multiply_add(x, signs, shuffle_xor<kDistance>(x));
}

PACELINE_INLINE Group load_group(const float* from) {
  return {load(from), load(from + kWidth), load(from + 2 * kWidth), load(from + 3 * kWidth)};
}

// The Hadamard transform, unscaled: a product of two such groups is kGroup times too large.
PACELINE_INLINE Group hadamard(const Group& x) {
  const auto within = [&](Floats values) PACELINE_LAMBDA {
    return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(values))));
  };
  const Floats a = within(x.a), b = within(x.b), c = within(x.c), d = within(x.d);
  return {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
}

// `x` is the two vectors of half a group, added. Each lane gets the sum over its chain (formats.h).
PACELINE_INLINE Floats chain_sums(Floats x) {
  x = x + shuffle_xor<8>(x);
  x = x + shuffle_xor<4>(x);
  return x + shuffle_xor<1>(x);
}

// The smallest scale at which `peaks` fit in a byte and no chain's L2 norm is above `max_norm`.
PACELINE_INLINE float min_scale(const Group& x, Floats peaks, int max_norm) {
  const Floats squares =
      greater(chain_sums(x.a * x.a + x.b * x.b), chain_sums(x.c * x.c + x.d * x.d));
  const Floats limits = greater(squares * broadcast(1.0f / (max_norm * max_norm)),
                                peaks * peaks * broadcast(1.0f / 127 / 127));
  return greater(__builtin_sqrtf(reduce_max(limits)), 1e-18f);  // below this, squares underflow
}

template <class Measure>
PACELINE_INLINE Floats largest(const Group& x, Measure measure) {
  return greater(greater(measure(x.a), measure(x.b)), greater(measure(x.c), measure(x.d)));
}

// Stores x / scale, rounded, and returns the same as floats.
PACELINE_INLINE Group round_to_bytes(const Group& x, float scale, int8_t* bytes) {
  const Floats inverse = broadcast(1 / scale);
  float rounded[kGroup];
  const auto round = [&](Floats values, int i) PACELINE_LAMBDA {
    values = values * inverse + broadcast(kRounder);
    store(rounded + i * kWidth, values);
    return values - broadcast(kRounder);
  };
  const Group whole{round(x.a, 0), round(x.b, 1), round(x.c, 2), round(x.d, 3)};
  for (int i = 0; i < kGroup; ++i) bytes[i] = static_cast<int8_t>(read<uint32_t>(rounded + i));
  return whole;
}

PACELINE_INLINE float activation_scale(const Group& x) {
  // AVX2 saturates each pair of products, so the sum of a pair has to fit in a byte as well.
  const Floats peaks = largest(x, [](Floats v) PACELINE_LAMBDA {
    return greater(magnitude(v), magnitude(v + shuffle_xor<1>(v)));
  });
  return min_scale(x, peaks, kMaxActivationNorm);
}

PACELINE_INLINE void round_activations(const Group& x, float scale, QuantizedGroup& out) {
  const Group whole = round_to_bytes(x, scale, out.values);
  const Floats halves[2] = {chain_sums(whole.a + whole.b), chain_sums(whole.c + whole.d)};
  int32_t total = 0;
  for (int half = 0; half < 2; ++half) {
    const IntVector offsets =
        __builtin_convertvector(halves[half].part[0] * float{-kWeightBias}, IntVector);
    for (int pair = 0; pair < 2; ++pair) {
      out.chain_offsets[half][pair] = static_cast<uint16_t>(offsets[2 * pair]);
      total += offsets[2 * pair];
    }
  }
  out.offset = total;
  out.scale = scale / kGroup;
}

// Within a group each stage waits for the one before. So several groups go through a stage in turn,
// and the CPU can overlap them.
void prepare_groups(const float* row, int groups, QuantizedGroup* out) {
  constexpr int kTogether = 12;
  for (int first = 0; first < groups; first += kTogether) {
    const int count = lesser(kTogether, groups - first);
    Group rotated[kTogether];
    float scales[kTogether];
    for (int g = 0; g < count; ++g) rotated[g] = hadamard(load_group(row + (first + g) * kGroup));
    for (int g = 0; g < count; ++g) scales[g] = activation_scale(rotated[g]);
    for (int g = 0; g < count; ++g) round_activations(rotated[g], scales[g], out[first + g]);
  }
}

PACELINE_INLINE void quantize_block(Floats first, Floats second, QuantizedBlock& out) {
  const auto least_scale = [](Floats x) PACELINE_LAMBDA {
    const Floats twice_one_side = chain_sums(magnitude(x)) + magnitude(chain_sums(x));
    return greater(magnitude(x) * broadcast(1.0f / 127),
                   twice_one_side * broadcast(0.5f / kMaxOneSidedSum));
  };
  const float scale = greater(1e-18f, reduce_max(greater(least_scale(first), least_scale(second))));
  const Floats inverse = broadcast(1 / scale);
  float rounded[kBlock];
  const auto round_and_sum = [&](Floats values, int half) PACELINE_LAMBDA {
    values = values * inverse + broadcast(kRounder);
    store(rounded + half * kWidth, values);
    return reduce_sum(values - broadcast(kRounder));
  };
  const float first_sum = round_and_sum(first, 0), second_sum = round_and_sum(second, 1);
  for (int i = 0; i < kBlock; ++i) out.values[i] = static_cast<int8_t>(read<uint32_t>(rounded + i));
  const float sum = first_sum + second_sum;
  out.scale = scale;
  out.sum = sum * scale;
  out.half_sums[0] = first_sum * scale;
  out.half_sums[1] = second_sum * scale;
  out.offset = __builtin_convertvector(sum * -kWeightBias - Vector{}, IntVector)[0];
}

void prepare_blocks(const Matrix& matrix, const float* row, QuantizedBlock* blocks) {
  for (int i = 0; i < matrix.inputs; i += kGroup, blocks += 2) {
    Group x = load_group(row + i);
    if (matrix.input_scales) {
      const Group by = load_group(matrix.input_scales + i);
      x = hadamard({x.a * by.a, x.b * by.b, x.c * by.c, x.d * by.d});
    }
    quantize_block(x.a, x.b, blocks[0]);
    quantize_block(x.c, x.d, blocks[1]);
  }
}

void prepare_operand(const Matrix& matrix, const float* row, std::byte* operand) {
  const Format format = matrix.format;
  const int inputs = matrix.inputs;
  if (has_blocks(format))
    return prepare_blocks(matrix, row, reinterpret_cast<QuantizedBlock*>(operand));
  if (format != Format::kInt8) {
    __builtin_memcpy(operand, row, inputs * sizeof(float));
    return;
  }
  prepare_groups(row, inputs / kGroup, reinterpret_cast<QuantizedGroup*>(operand));
}

void prepare_remainder(const Matrix& matrix, const float* row, std::byte* operand) {
  auto* groups = reinterpret_cast<QuantizedGroup*>(operand);
  for (int g = 0; g < matrix.inputs / kGroup; ++g) {
    const Group x = hadamard(load_group(row + g * kGroup));
    const float scale = activation_scale(x);
    const Group whole = round_to_bytes(x, scale, groups[g].values);
    const Floats by = broadcast(scale);
    const Group left{x.a - whole.a * by, x.b - whole.b * by, x.c - whole.c * by,
                     x.d - whole.d * by};
    round_activations(left, activation_scale(left), groups[g]);
  }
}

// Writes one output's part of a group: a scale, and four bytes in each quad.
void quantize_weights(const float* values, Bfloat& scale, std::byte* quads) {
  const Group x = hadamard(load_group(values));
  const Floats peaks = largest(x, [](Floats v) PACELINE_LAMBDA { return magnitude(v); });
  const float least = min_scale(x, peaks, kMaxWeightNorm);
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
