// NEON with the dot-product extension: Apple silicon, Graviton 2, Raspberry Pi 5 and later.

#include "neon_floats.h"

namespace paceline {
namespace {

struct Int8 {
  static constexpr int kRows = 4, kQuadsPerRun = kGroup / kQuad;
  using Weights = int8x16_t;
  using Sums = int32x4_t;

  static PACELINE_INLINE Weights load(const std::byte* from) { return load_signed(from); }
  static PACELINE_INLINE Weights from_codes(BitVector codes) { return Weights(codes); }

  template <class Group>
  static PACELINE_INLINE Sums begin(const Group&, int) {
    return Sums{};
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    return opaque(vdotq_s32(sums, weights, int8x16_t(quad)));
  }

  static PACELINE_INLINE IntVector end(Sums sums) { return sums; }
};

using FullRangeInt8 = Int8;

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kNeonDot = make_kernels("neon-dot");
}
