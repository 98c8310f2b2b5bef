// AVX2: Intel since 2013, AMD since 2015.

#include "avx_floats.h"

namespace paceline {
namespace {

PACELINE_INLINE IntVector dot_pairs(IntVector sums, IntVector pairs, IntVector pair) {
  const __m256i products = _mm256_madd_epi16(__m256i(pairs), __m256i(pair));
  return opaque(IntVector(BitVector(sums) + BitVector(products)));
}

// Sums stay in 16 bits for a whole chain (formats.h). They may wrap on the way, but the result
// fits.
struct Int8 {
  static constexpr int kRows = 4, kQuadsPerRun = kChainQuads;
  using Weights = __m256i;
  using Sums = __m256i;

  static PACELINE_INLINE Weights load(const std::byte* from) { return read<Weights>(from); }
  static PACELINE_INLINE Weights from_codes(BitVector codes) { return Weights(codes); }

  static PACELINE_INLINE Sums begin(const QuantizedGroup& group, int run) {
    return Sums(broadcast_word(group.chain_offsets[run]));
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    return opaque(_mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, __m256i(quad))));
  }

  static PACELINE_INLINE IntVector end(Sums sums) {
    return IntVector(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
  }
};

// Without a bound on the norms, even one pair of products can overflow if the weights are biased.
// So they give their signs to the activations, and each pair is widened at once.
struct FullRangeInt8 {
  static constexpr int kQuadsPerRun = kGroup / kQuad;
  struct Weights {
    __m256i values, magnitudes;
  };
  using Sums = IntVector;

  static PACELINE_INLINE Weights load(const std::byte* from) {
    const __m256i values = read<__m256i>(from) ^ _mm256_set1_epi8(-kWeightBias);
    return {values, _mm256_abs_epi8(values)};
  }

  static PACELINE_INLINE Sums begin(const QuantizedBlock&, int) { return Sums{}; }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    const __m256i with_signs = _mm256_sign_epi8(__m256i(quad), weights.values);
    return opaque(sums + Int8::end(_mm256_maddubs_epi16(weights.magnitudes, with_signs)));
  }

  static PACELINE_INLINE IntVector end(Sums sums) { return sums; }
};

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kAvx2 = make_kernels("avx2");
}
