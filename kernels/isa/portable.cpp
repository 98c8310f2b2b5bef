// No intrinsics: for any little-endian CPU that GCC or Clang can build for.

#define PACELINE_LANES 4
#include "../generic/vector.h"

namespace paceline {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr int kFloatsInRegisters = 3;

// Rounds twice where the others round once, which is the only way that their results differ.
PACELINE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }
PACELINE_INLINE Vector max_lanes(Vector a, Vector b) { return a > b ? a : b; }

using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));

PACELINE_INLINE BitVector widen_bits(const void* from) {
  return __builtin_convertvector(read<Narrow>(from), BitVector);
}

PACELINE_INLINE Vector widen(const Bfloat* from) { return Vector(widen_bits(from) << 16); }

// Exponents differ by 127 - 15, so one multiplication converts subnormal halves too.
PACELINE_INLINE Vector widen(const Half* from) {
  const BitVector bits = widen_bits(from);
  return Vector((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

PACELINE_INLINE IntVector load_pairs(const Pair* from) { return read<IntVector>(from); }

// A masked position may hold anything, so the sum is unsigned, for which wrapping is defined.
PACELINE_INLINE IntVector dot_pairs(IntVector sums, IntVector pairs, IntVector pair) {
  const auto first = [](IntVector both) { return IntVector(BitVector(both) << 16) >> 16; };
  return IntVector(BitVector(sums) + BitVector(first(pairs) * first(pair)) +
                   BitVector((pairs >> 16) * (pair >> 16)));
}

PACELINE_INLINE BitVector look_up(const uint8_t* table, BitVector indices) {
  uint8_t bytes[sizeof indices];
  write(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<BitVector>(bytes);
}

// Each 16-bit lane sums one chain (formats.h).
struct Int8 {
  static constexpr int kRows = 2, kQuadsPerRun = kChainQuads;
  using Sums = int16_t __attribute__((vector_size(4 * kLanes)));
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  struct Weights {
    Sums even, odd;
  };

  static PACELINE_INLINE Weights load(const std::byte* from) {
    const Pairs pairs = read<Pairs>(from);
    return {Sums(pairs & 0xff) - kWeightBias, Sums(pairs >> 8) - kWeightBias};
  }

  static PACELINE_INLINE Weights from_codes(BitVector codes) {
    return {Sums(Pairs(codes) & 0xff), Sums(Pairs(codes) >> 8)};
  }

  template <class Group>
  static PACELINE_INLINE Sums begin(const Group&, int) {
    return Sums{};
  }

  static PACELINE_INLINE Sums add(Sums sums, Weights weights, IntVector quad) {
    const Sums even = Sums(Pairs(quad) << 8) >> 8, odd = Sums(quad) >> 8;
    return opaque(sums + weights.even * even + weights.odd * odd);
  }

  static PACELINE_INLINE IntVector end(Sums sums) {
    return (IntVector(BitVector(sums) << 16) >> 16) + (IntVector(sums) >> 16);
  }
};

using FullRangeInt8 = Int8;

}  // namespace
}  // namespace paceline

#include "../generic/table.h"

namespace paceline {
extern const Kernels kPortable = make_kernels("portable");
}
