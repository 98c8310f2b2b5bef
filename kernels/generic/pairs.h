// Vectors of 16-bit integers with one scale each, which attention multiplies when the cache has 16
// bits. Their products are summed in 32 bits, and so are exact.
#pragma once

#include "floats.h"

namespace paceline {
namespace {

// Sixteen Pairs, or sixteen sums of their products.
struct Integers {
  IntVector part[kParts];
};

PACELINE_INLINE Integers load(const Pair* from) {
  Integers pairs;
  PACELINE_UNROLL
  for (int p = 0; p < kParts; ++p) pairs.part[p] = load_pairs(from + p * kLanes);
  return pairs;
}

PACELINE_INLINE IntVector broadcast(const Pair& pair) { return broadcast_word(&pair); }

PACELINE_INLINE Integers multiply_add(IntVector pair, Integers pairs, Integers sums) {
  PACELINE_UNROLL
  for (int p = 0; p < kParts; ++p) sums.part[p] = dot_pairs(sums.part[p], pairs.part[p], pair);
  return sums;
}

PACELINE_INLINE Floats to_floats(Integers sums) {
  return PACELINE_EACH(__builtin_convertvector(sums.part[p], Vector));
}

// Stores sixteen values times `inverse_scale`, rounded.
PACELINE_INLINE void store_rounded(Pair* to, Floats values, float inverse_scale) {
  const Floats rounded = multiply_add(values, broadcast(inverse_scale), broadcast(kRounder));
  using Words = uint32_t __attribute__((vector_size(4 * kWidth)));
  using LowHalves = uint16_t __attribute__((vector_size(2 * kWidth)));
  Words words;
  __builtin_memcpy(&words, &rounded, sizeof words);
  const LowHalves halves = __builtin_convertvector(words, LowHalves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

// By Cauchy-Schwarz, a dot product is at most the product of two L2 norms, so these limits keep
// every sum within 32 bits. Rounding adds at most half the root of a vector's length to its norm.
constexpr int kMaxKeyNorm = 46'000;      // and a query's
constexpr int kMaxWeightsNorm = 32'000;  // of a query's weights in one segment
constexpr int kMaxValue = 5'900;
static_assert(int64_t{kMaxKeyNorm + 300} * (kMaxKeyNorm + 300) <= INT32_MAX);
static_assert(double{kMaxWeightsNorm + 6} * (kMaxWeightsNorm + 6) * kMaxValue * kMaxValue *
                  kSegment <=
              double{INT32_MAX} * INT32_MAX);

// e^x for x <= 0, to within 3 parts in a million. That is finer than a weight's 16 bits, and
// quicker than `exponential`. It too is exactly 0 below -64.
PACELINE_INLINE Floats rough_exponential(Floats x) {
  const Floats log2_e = broadcast(1.44269504f);
  const Floats rounded = multiply_add(x, log2_e, broadcast(kRounder));
  const Floats r = multiply_add(x, log2_e, broadcast(kRounder) - rounded);
  Floats power =
      multiply_add(broadcast(0.00957010206f), r, broadcast(0.0559178632f));  // 2^r, a minimax fit
  power = multiply_add(power, r, broadcast(0.240247448f));
  power = multiply_add(power, r, broadcast(0.693121814f));
  power = multiply_add(power, r, broadcast(0.999999261f));
  const Floats scaled =
      PACELINE_EACH(Vector(BitVector(power.part[p]) + (BitVector(rounded.part[p]) << 23)));
  return if_less(x, broadcast(-64.0f), Floats{}, scaled);
}

constexpr float kLeastScale = 0x1p-32f;

PACELINE_INLINE float peak(const float* values, int width) {
  Floats peaks = broadcast(kLeastScale);
  for (int i = 0; i < width; i += kWidth) peaks = greater(peaks, magnitude(load(values + i)));
  return reduce_max(peaks);
}

// The smallest scale at which a key or a query fits. A NaN among the values makes it NaN.
PACELINE_INLINE float key_scale(const float* values, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += kWidth) {
    squares = multiply_add(load(values + i), load(values + i), squares);
  }
  return greater(peak(values, width) * (1.0f / INT16_MAX),
                 __builtin_sqrtf(reduce_sum(squares)) * (1.0f / kMaxKeyNorm));
}

// A position in the cache has two scales: its key's, and its value's peak. Kept in an array of
// their own they would slow decoding by a sixth, since that is one more place to fetch from. So
// each is rounded up to an 8-bit float, and these take the place of the lowest bits of the key's
// first 8 Pairs. A key still has far more bits than float16 would give it.
constexpr int kScaleBits = 8;
constexpr int kDroppedBits = 21;  // of a float32, which leaves four scales in each power of two
constexpr uint32_t kLeastScaleBits = (127 - 32) << 23;

struct RoundedScale {
  int code;
  float value;

  PACELINE_INLINE explicit RoundedScale(float scale) {
    scale = greater(scale, kLeastScale);
    const uint32_t steps =
        (read<uint32_t>(&scale) - kLeastScaleBits + (1 << kDroppedBits) - 1) >> kDroppedBits;
    code = lesser(steps, (1u << kScaleBits) - 1);
    const uint32_t bits = kLeastScaleBits + (code << kDroppedBits);
    value = read<float>(&bits);
  }
};

PACELINE_INLINE void embed_scales(Pair* key, RoundedScale key_scale, RoundedScale value_peak) {
  for (int bit = 0; bit < kScaleBits; ++bit) {
    key[bit].first = (key[bit].first & ~1) | (key_scale.code >> bit & 1);
    key[bit].second = (key[bit].second & ~1) | (value_peak.code >> bit & 1);
  }
}

// For a block's 16 positions. Whatever an unwritten one holds, its scales are finite.
PACELINE_INLINE void extract_scales(const Pair* keys, float* key_scales, float* value_peaks) {
  for (int lane = 0; lane < kWidth; lane += kLanes) {
    BitVector codes{};
    PACELINE_UNROLL
    for (int bit = 0; bit < kScaleBits; ++bit) {
      codes |= (read<BitVector>(keys + bit * kWidth + lane) & 0x00010001) << bit;
    }
    write(key_scales + lane, kLeastScaleBits + (codes << kDroppedBits));
    write(value_peaks + lane, kLeastScaleBits + (codes >> 16 << kDroppedBits));
  }
}

}  // namespace
}  // namespace paceline
