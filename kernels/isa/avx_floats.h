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

PACELINE_INLINE IntVector load_pairs(const Pair* from) { return read<IntVector>(from); }

PACELINE_INLINE BitVector look_up(const uint8_t* table, BitVector indices) {
  const __m256i both = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return BitVector(_mm256_shuffle_epi8(both, __m256i(indices)));
}

}  // namespace
}  // namespace paceline
