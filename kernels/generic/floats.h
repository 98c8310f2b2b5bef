// Sixteen floats, in as many machine vectors as that takes. Because the width is the same on every
// CPU, so is the order of every sum.
#pragma once

#include "vector.h"

namespace paceline {
namespace {

constexpr int kParts = kWidth / kLanes;
constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

struct Floats {
  Vector part[kParts];
};

template <class Part>
PACELINE_INLINE Floats from_parts(Part part) {
  Floats result;
  PACELINE_UNROLL
  for (int p = 0; p < kParts; ++p) result.part[p] = part(p);
  return result;
}

#define PACELINE_EACH(expression) from_parts([&](int p) PACELINE_LAMBDA { return expression; })

PACELINE_INLINE Floats operator+(Floats a, Floats b) {
  return PACELINE_EACH(a.part[p] + b.part[p]);
}
PACELINE_INLINE Floats operator-(Floats a, Floats b) {
  return PACELINE_EACH(a.part[p] - b.part[p]);
}
PACELINE_INLINE Floats operator*(Floats a, Floats b) {
  return PACELINE_EACH(a.part[p] * b.part[p]);
}
PACELINE_INLINE Floats operator/(Floats a, Floats b) {
  return PACELINE_EACH(a.part[p] / b.part[p]);
}

PACELINE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return PACELINE_EACH(multiply_add(a.part[p], b.part[p], c.part[p]));
}

PACELINE_INLINE Floats greater(Floats a, Floats b) {
  return PACELINE_EACH(max_lanes(a.part[p], b.part[p]));
}

PACELINE_INLINE Floats magnitude(Floats a) {
  return PACELINE_EACH(Vector(IntVector(a.part[p]) & INT32_MAX));
}

// Lane by lane, a < b ? yes : no.
PACELINE_INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return PACELINE_EACH(a.part[p] < b.part[p] ? yes.part[p] : no.part[p]);
}

PACELINE_INLINE Floats broadcast(float value) {
  return from_parts([&](int) PACELINE_LAMBDA { return value - Vector{}; });
}

template <class Lane>
PACELINE_INLINE Floats by_lane(Lane lane) {
  return PACELINE_EACH(from_lanes<Vector>([&](int i) { return float(lane(p * kLanes + i)); }));
}

PACELINE_INLINE Floats load(const float* from) {
  return PACELINE_EACH(read<Vector>(from + p * kLanes));
}
PACELINE_INLINE Floats load(const Half* from) { return PACELINE_EACH(widen(from + p * kLanes)); }
PACELINE_INLINE Floats load(const Bfloat* from) { return PACELINE_EACH(widen(from + p * kLanes)); }

PACELINE_INLINE void store(float* to, Floats values) {
  PACELINE_UNROLL
  for (int p = 0; p < kParts; ++p) write(to + p * kLanes, values.part[p]);
}

// For arrays with no padding, of which `left` values remain. Lanes past the end read as 0.
PACELINE_INLINE Floats load_up_to(const float* from, int left) {
  if (left >= kWidth) return load(from);
  float padded[kWidth] = {};
  for (int i = 0; i < left; ++i) padded[i] = from[i];
  return load(padded);
}

PACELINE_INLINE void store_up_to(float* to, int left, Floats values) {
  if (left >= kWidth) return store(to, values);
  float padded[kWidth];
  store(padded, values);
  for (int i = 0; i < left; ++i) to[i] = padded[i];
}

// Lane i takes the value of lane i ^ kDistance.
template <int kDistance>
PACELINE_INLINE Floats shuffle_xor(Floats a) {
  if constexpr (kDistance >= kLanes) {
    return PACELINE_EACH(a.part[p ^ (kDistance / kLanes)]);
  } else {
    const IntVector order = from_lanes<IntVector>([](int i) { return i ^ kDistance; });
#if defined(__clang__)
    return PACELINE_EACH(from_lanes<Vector>([&](int i) { return a.part[p][order[i]]; }));
#else
    return PACELINE_EACH(__builtin_shuffle(a.part[p], order));
#endif
  }
}

PACELINE_INLINE float reduce_sum(Floats a) {
  a = a + shuffle_xor<8>(a);
  a = a + shuffle_xor<4>(a);
  a = a + shuffle_xor<2>(a);
  return (a + shuffle_xor<1>(a)).part[0][0];
}

PACELINE_INLINE float reduce_max(Floats a) {
  a = greater(a, shuffle_xor<8>(a));
  a = greater(a, shuffle_xor<4>(a));
  a = greater(a, shuffle_xor<2>(a));
  return greater(a, shuffle_xor<1>(a)).part[0][0];
}

// e^x for x <= 0, as 2^n * e^r with a short series for the small r. It is exactly 1 at 0, and
// exactly 0 below -64, which keeps slow subnormal numbers out of the products that follow.
PACELINE_INLINE Floats exponential(Floats x) {
  const Floats rounded = multiply_add(x, broadcast(1.44269504f), broadcast(kRounder));
  const Floats n = rounded - broadcast(kRounder);
  const Floats r = multiply_add(n, broadcast(-0.693147181f), x);
  Floats series = multiply_add(broadcast(1.0f / 720), r, broadcast(1.0f / 120));
  series = multiply_add(series, r, broadcast(1.0f / 24));
  series = multiply_add(series, r, broadcast(1.0f / 6));
  series = multiply_add(series, r, broadcast(1.0f / 2));
  series = multiply_add(series, r, broadcast(1.0f));
  series = multiply_add(series, r, broadcast(1.0f));
  const Floats scaled =
      PACELINE_EACH(Vector(BitVector(series.part[p]) + (BitVector(rounded.part[p]) << 23)));
  return if_less(x, broadcast(-64.0f), Floats{}, scaled);
}

}  // namespace
}  // namespace paceline
