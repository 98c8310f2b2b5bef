// AVX-VNNI, a 256-bit dot product: Intel's desktops and laptops since Alder Lake.

#include "avx_floats.h"

namespace paceline {
namespace {

PACELINE_INLINE IntVector dot_pairs(IntVector sums, IntVector pairs, IntVector pair) {
  return IntVector(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(pairs), __m256i(pair)));
}

struct Int8 {
  static constexpr int kRows = 6, kQuadsPerRun = kGroup / kQuad;
  using Weights = __m256i;
  using Sums = __m256i;

  static PACELINE_INLINE Weights load(const std::byte* from) { return read<Weights>(from); }
  static PACELINE_INLINE Weights from_codes(BitVector codes) { return Weights(codes); }

  template <class Group>
  static PACELINE_INLINE Sums begin(const Group& group, int) {
    return Sums(broadcast_word(&group.offset));
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    return opaque(_mm256_dpbusd_avx_epi32(sums, weights, __m256i(quad)));
  }

  static PACELINE_INLINE IntVector end(Sums sums) { return IntVector(sums); }
};

using FullRangeInt8 = Int8;

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kAvxVnni = make_kernels("avx-vnni");
}
