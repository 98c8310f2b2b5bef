// AVX2: Intel since 2013, AMD since 2015.

#include "avx_floats.h"

namespace paceline {
namespace {

// Sums stay in 16 bits for a whole chain (formats.h). They may wrap on the way, but the result
// fits.
struct Int8 {
  static constexpr int kRows = 4, kQuadsPerRun = kChainQuads;
  using Weights = __m256i;
  using Sums = __m256i;

  static PACELINE_INLINE Weights load(const std::byte* from) { return read<Weights>(from); }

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

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kAvx2 = make_kernels("avx2");
}
