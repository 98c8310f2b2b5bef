// Floats in 256-bit registers, for AVX2 and AVX-VNNI alike.
#pragma once

#include <immintrin.h>

#define PACELINE_LANES 8
#include "../generic/vector.h"

namespace paceline {
namespace {

constexpr int kFloatsInRegisters = 6;

PACELINE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
  return _mm256_fmadd_ps(a, b, c);
}
PACELINE_INLINE Vector max_lanes(Vector a, Vector b) { return _mm256_max_ps(a, b); }
PACELINE_INLINE Vector widen(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }

PACELINE_INLINE Vector widen(const Bfloat* from) {
  return Vector(BitVector(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}

PACELINE_INLINE void narrow(Half* to, Vector values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace paceline
