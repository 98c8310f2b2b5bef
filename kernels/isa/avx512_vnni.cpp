// AVX-512 with VNNI: Intel's servers since Cascade Lake, AMD since Zen 4.

#include <immintrin.h>

#define PACELINE_LANES 16
#include "../generic/vector.h"

namespace paceline {
namespace {

constexpr int kFloatsInRegisters = 24;

// The masked forms give the same instructions. GCC 12 warns about its own unmasked ones.
constexpr uint16_t kAll = 0xffff;

PACELINE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
  return _mm512_fmadd_ps(a, b, c);
}
PACELINE_INLINE Vector max_lanes(Vector a, Vector b) { return _mm512_maskz_max_ps(kAll, a, b); }

PACELINE_INLINE Vector widen(const Half* from) {
  return _mm512_maskz_cvtph_ps(kAll, read<__m256i>(from));
}

PACELINE_INLINE Vector widen(const Bfloat* from) {
  return Vector(BitVector(_mm512_maskz_cvtepu16_epi32(kAll, read<__m256i>(from))) << 16);
}

PACELINE_INLINE IntVector load_pairs(const Pair* from) { return read<IntVector>(from); }

PACELINE_INLINE IntVector dot_pairs(IntVector sums, IntVector pairs, IntVector pair) {
  return IntVector(_mm512_dpwssd_epi32(__m512i(sums), __m512i(pairs), __m512i(pair)));
}

PACELINE_INLINE BitVector look_up(const uint8_t* table, BitVector indices) {
  const __m512i all = _mm512_maskz_broadcast_i32x4(kAll, read<__m128i>(table));
  return BitVector(_mm512_shuffle_epi8(all, __m512i(indices)));
}

struct Int8 {
  static constexpr int kRows = 8, kQuadsPerRun = kGroup / kQuad;
  using Weights = __m512i;
  using Sums = __m512i;

  static PACELINE_INLINE Weights load(const std::byte* from) { return read<Weights>(from); }
  static PACELINE_INLINE Weights from_codes(BitVector codes) { return Weights(codes); }

  template <class Group>
  static PACELINE_INLINE Sums begin(const Group& group, int) {
    return Sums(broadcast_word(&group.offset));
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    return opaque(_mm512_dpbusd_epi32(sums, weights, __m512i(quad)));
  }

  static PACELINE_INLINE IntVector end(Sums sums) { return IntVector(sums); }
};

using FullRangeInt8 = Int8;

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kAvx512Vnni = make_kernels("avx512-vnni");
}
