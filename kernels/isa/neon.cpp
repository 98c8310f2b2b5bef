// NEON as every 64-bit Arm CPU has it.

#include "neon_floats.h"

namespace paceline {
namespace {

// Each 16-bit lane sums half a chain (formats.h), which the whole chain's bound covers.
struct Int8 {
  static constexpr int kRows = 2, kQuadsPerRun = kChainQuads;
  using Weights = int8x16_t;
  struct Sums {
    int16x8_t low, high;
  };

  static PACELINE_INLINE Weights load(const std::byte* from) { return load_signed(from); }
  static PACELINE_INLINE Weights from_codes(BitVector codes) { return Weights(codes); }

  template <class Group>
  static PACELINE_INLINE Sums begin(const Group&, int) {
    return {int16x8_t{}, int16x8_t{}};
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    return {opaque(vmlal_s8(sums.low, vget_low_s8(weights), vget_low_s8(int8x16_t(quad)))),
            opaque(vmlal_high_s8(sums.high, weights, int8x16_t(quad)))};
  }

  static PACELINE_INLINE IntVector end(Sums sums) {
    return vpaddq_s32(vpaddlq_s16(sums.low), vpaddlq_s16(sums.high));
  }
};

using FullRangeInt8 = Int8;

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kNeon = make_kernels("neon");
}
