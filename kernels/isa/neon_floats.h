// What NEON has with and without the dot-product extension.
#pragma once

#include <arm_neon.h>

#define PACELINE_LANES 4
#include "../generic/vector.h"

namespace paceline {
namespace {

constexpr int kFloatsInRegisters = 6;

PACELINE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }
PACELINE_INLINE Vector max_lanes(Vector a, Vector b) { return vmaxq_f32(a, b); }
PACELINE_INLINE Vector widen(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }

PACELINE_INLINE Vector widen(const Bfloat* from) {
  return Vector(vshll_n_u16(read<uint16x4_t>(from), 16));
}

// NEON cannot add neighbouring products, so the pairs are taken apart: four firsts, four seconds.
PACELINE_INLINE IntVector load_pairs(const Pair* from) {
  const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return IntVector(vqtbl1q_u8(read<uint8x16_t>(from), order));
}

PACELINE_INLINE IntVector dot_pairs(IntVector sums, IntVector pairs, IntVector pair) {
  sums = vmlal_laneq_s16(sums, vget_low_s16(int16x8_t(pairs)), int16x8_t(pair), 0);
  return vmlal_high_laneq_s16(sums, int16x8_t(pairs), int16x8_t(pair), 1);
}

PACELINE_INLINE BitVector look_up(const uint8_t* table, BitVector indices) {
  return BitVector(vqtbl1q_u8(read<uint8x16_t>(table), uint8x16_t(indices)));
}

// Arm multiplies signed by signed, so it takes the bias off the weights and needs no offsets.
PACELINE_INLINE int8x16_t load_signed(const std::byte* from) {
  return int8x16_t(veorq_u8(read<uint8x16_t>(from), vdupq_n_u8(kWeightBias)));
}

}  // namespace
}  // namespace paceline
