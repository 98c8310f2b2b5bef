// A tile of float products, held in registers. Attention and unquantized matrices both use it.
#pragma once

#include "floats.h"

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

template <int kRows, int kColumns>
struct Tile {
  Floats sums[kRows][kColumns];

  PACELINE_INLINE Tile() {
    each([](Floats& sum, int, int) PACELINE_LAMBDA { sum = Floats{}; });
  }

  // sums[r][c] += left[r][k] * column(c)[k], for each k in order. For each vector that it reads
  // from a column, it prefetches one that is needed later, counting up from prefetch_from(c).
  template <class Column, class PrefetchFrom>
  PACELINE_INLINE void add(const float* left, size_t left_stride, Column column,
                           size_t column_stride, int depth, PrefetchFrom prefetch_from) {
    for (int k = 0; k < depth; ++k) {
      PACELINE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const auto* from = column(c) + k * column_stride;
        prefetch(prefetch_from(c) + k * kWidth * sizeof *from);
        const Floats right = load(from);
        PACELINE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][c] = multiply_add(broadcast(left[r * left_stride + k]), right, sums[r][c]);
        }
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

  PACELINE_INLINE void store_to(float* out, size_t stride) {
    each([&](Floats sum, int r, int c)
             PACELINE_LAMBDA { store(out + r * stride + c * kWidth, sum); });
  }
};

}  // namespace
}  // namespace paceline
