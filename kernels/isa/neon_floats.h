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

PACELINE_INLINE void narrow(Half* to, Vector values) { write(to, vcvt_f16_f32(values)); }

PACELINE_INLINE BitVector look_up(const uint8_t* table, BitVector indices) {
  return BitVector(vqtbl1q_u8(read<uint8x16_t>(table), uint8x16_t(indices)));
}

// Arm multiplies signed by signed, so it takes the bias off the weights and needs no offsets.
PACELINE_INLINE int8x16_t load_signed(const std::byte* from) {
  return int8x16_t(veorq_u8(read<uint8x16_t>(from), vdupq_n_u8(kWeightBias)));
}

}  // namespace
}  // namespace paceline
