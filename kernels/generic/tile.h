// A tile of products, held in registers. Attention and unquantized matrices both use it.
#pragma once

#include "pairs.h"

namespace paceline {
namespace {

template <int kValue>
struct Size {
  static constexpr int value = kValue;
};

// Covers [first, end) with calls of body(Size<n>, first), where n is kMost except in the last.
template <int kMost, class Body>
PACELINE_INLINE void in_tiles(int first, int end, Body body) {
  for (; first + kMost <= end; first += kMost) body(Size<kMost>{}, first);
  if constexpr (kMost > 1) {
    if (first < end) in_tiles<kMost - 1>(first, end, body);
  }
}

constexpr int kTileRows = kFloatsInRegisters < 6 ? kFloatsInRegisters : 6;

// A tile of few rows takes more columns, so that there are enough independent sums to keep the CPU
// busy.
constexpr int tile_columns(int rows) {
  const int fitting = (kFloatsInRegisters - 1) / rows;  // several columns need a spare register
  return fitting < 1 ? 1 : fitting > 4 ? 4 : fitting;
}

// Sums is Floats for products of floats, and Integers for those of Pairs.
template <int kRows, int kColumns, class Sums = Floats>
struct Tile {
  Sums sums[kRows][kColumns];

  PACELINE_INLINE Tile() {
    each([](Sums& sum, int, int) PACELINE_LAMBDA { sum = Sums{}; });
  }

  // sums[r][c] += left[r] * column(c)
  template <class Left, class Column>
  PACELINE_INLINE void add(const Left* left, size_t left_stride, Column column) {
    PACELINE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const Sums right = load(column(c));
      PACELINE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][c] = multiply_add(broadcast(left[r * left_stride]), right, sums[r][c]);
      }
    }
  }

  template <class Body>
  PACELINE_INLINE void each(Body body) {
    PACELINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PACELINE_UNROLL
      for (int c = 0; c < kColumns; ++c) body(sums[r][c], r, c);
    }
  }
};

}  // namespace
}  // namespace paceline
