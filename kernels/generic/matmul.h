// Rows of activations times a packed matrix: nine tenths of a step.
//
// A panel is read from memory once and stays in the nearest cache while every tile of rows passes
// over it. So one row is bound by memory, and each further row costs only its arithmetic.
#pragma once

#include "epilogue.h"
#include "tile.h"

namespace paceline {
namespace {

// The prefetch distance for each row. Any further ahead, the hardware prefetcher does better.
constexpr int kPrefetchBytes = 512;

PACELINE_INLINE const std::byte* panel_in(const Matrix& matrix, int panel) {
  return matrix.data + panel * panel_bytes(matrix.format, matrix.inputs);
}

PACELINE_INLINE const std::byte* quads_in(const std::byte* panel, int inputs, int group) {
  return panel + scale_bytes(inputs) + group * kGroup * kWidth;
}

// Prefetches weights at an even pace, so that reading memory overlaps with the arithmetic.
struct Prefetcher {
  uintptr_t address;
  int step;  // bytes for each quad that a tile computes

  PACELINE_INLINE void advance() {
    prefetch(address);
    address += step;
  }
};

// Exact integer products of one group, for kRows rows and 16 outputs.
template <int kRows>
PACELINE_INLINE void multiply_group(const std::byte* quads,
                                    const QuantizedGroup* const (&rows)[kRows],
                                    Prefetcher& prefetcher, IntVector (&totals)[kRows][kParts]) {
  PACELINE_UNROLL
  for (int run = 0; run < kGroup / kQuad / Int8::kQuadsPerRun; ++run) {
    Int8::Sums sums[kRows][kParts];
    PACELINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PACELINE_UNROLL
      for (int p = 0; p < kParts; ++p) sums[r][p] = Int8::begin(*rows[r], run);
    }
    PACELINE_UNROLL
    for (int i = 0; i < Int8::kQuadsPerRun; ++i) {
      const int q = run * Int8::kQuadsPerRun + i;
      prefetcher.advance();
      Int8::Weights weights[kParts];
      PACELINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        weights[p] = Int8::load(quads + q * kQuadBytes + p * sizeof(IntVector));
      }
      PACELINE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const IntVector quad = broadcast_word(rows[r]->values + q * kQuad);
        PACELINE_UNROLL
        for (int p = 0; p < kParts; ++p) sums[r][p] = Int8::add(sums[r][p], weights[p], quad);
      }
    }
    PACELINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PACELINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        totals[r][p] = run == 0 ? Int8::end(sums[r][p]) : totals[r][p] + Int8::end(sums[r][p]);
      }
    }
  }
}

// Adds one group of a panel, scaled, to kRows rows of `sums`.
template <int kRows>
PACELINE_INLINE void add_group(const std::byte* panel, int inputs, int group,
                               const QuantizedGroup* operands, Prefetcher& prefetcher,
                               float* sums) {
  const QuantizedGroup* rows[kRows];
  PACELINE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    // Or the compiler would load a row's quads once for two panels, and keep them on the stack.
    rows[r] = opaque(operands + r * (inputs / kGroup) + group);
  }
  IntVector totals[kRows][kParts] = {};
  multiply_group<kRows>(quads_in(panel, inputs, group), rows, prefetcher, totals);
  const Floats weight_scales = load(reinterpret_cast<const Bfloat*>(panel) + group * kWidth);
  PACELINE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats total = PACELINE_EACH(__builtin_convertvector(totals[r][p], Vector));
    const Floats scale = weight_scales * broadcast(rows[r]->scale);
    store(sums + r * kWidth, multiply_add(total, scale, load(sums + r * kWidth)));
  }
}

template <int kRows>
__attribute__((noinline)) void multiply_tile(const Product& product, int panel, int first_row,
                                             Prefetcher prefetcher) {
  const int inputs = product.matrix.inputs, groups = inputs / kGroup;
  const std::byte* data = panel_in(product.matrix, panel);
  const auto* rows =
      reinterpret_cast<const QuantizedGroup*>(product.operands) + size_t{1} * first_row * groups;
  alignas(kCacheLine) float sums[kRows * kWidth];
  PACELINE_UNROLL
  for (int r = 0; r < kRows; ++r) store(sums + r * kWidth, Floats{});
  for (int g = 0; g < groups; ++g) add_group<kRows>(data, inputs, g, rows, prefetcher, sums);
  epilogue(product, panel, first_row, kRows, sums);
}

// Each tile prefetches a part of the next panel.
void multiply_tiles(const Product& product) {
  const int inputs = product.matrix.inputs, tiles = divide_up(product.rows, Int8::kRows);
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    Prefetcher prefetcher{
        address_of(panel_in(product.matrix, panel)) + panel_bytes(Format::kInt8, inputs),
        kQuadBytes / tiles + 1};
    in_tiles<Int8::kRows>(0, product.rows, [&](auto rows, int first) PACELINE_LAMBDA {
      multiply_tile<rows.value>(product, panel, first, prefetcher);
      prefetcher.address += prefetcher.step * (inputs / kQuad);
    });
  }
}

// A single tile waits only for memory, which serves two streams of reads faster than one. So it
// takes two panels at once, and prefetches one group ahead in each, on into the next two.
template <int kRows>
__attribute__((noinline)) void multiply_one_tile(const Product& product) {
  const int inputs = product.matrix.inputs, groups = inputs / kGroup;
  const auto* rows = reinterpret_cast<const QuantizedGroup*>(product.operands);
  for (int first = product.first_panel; first < product.end_panel; first += 2) {
    const int panels = lesser(2, product.end_panel - first);
    alignas(kCacheLine) float sums[2][kRows * kWidth] = {};
    for (int g = 0; g < groups; ++g) {
      for (int i = 0; i < panels; ++i) {
        const std::byte* data = panel_in(product.matrix, first + i);
        const uintptr_t next = address_of(data) + 2 * panel_bytes(Format::kInt8, inputs);
        prefetch(next + g * kWidth * sizeof(Bfloat));  // its scales
        Prefetcher prefetcher{
            g + 1 < groups ? address_of(quads_in(data, inputs, g + 1)) : next + scale_bytes(inputs),
            kQuadBytes};
        add_group<kRows>(data, inputs, g, rows, prefetcher, sums[i]);
      }
    }
    for (int i = 0; i < panels; ++i) epilogue(product, first + i, 0, kRows, sums[i]);
  }
}

void multiply_int8(const Product& product) {
  if (product.rows > Int8::kRows) return multiply_tiles(product);
  in_tiles<Int8::kRows>(0, product.rows,
                        [&](auto rows, int) { multiply_one_tile<rows.value>(product); });
}

template <class Weight>
void multiply_floats(const Product& product) {
  const int inputs = product.matrix.inputs;
  const auto* rows = reinterpret_cast<const float*>(product.operands);
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    const auto* weights = reinterpret_cast<const Weight*>(panel_in(product.matrix, panel));
    in_tiles<kTileRows>(0, product.rows, [&](auto size, int first) {
      float sums[size.value * kWidth] = {};
      // One long sum would lose more to rounding, the larger it grew, than short ones added up.
      for (int group = 0; group < inputs; group += kGroup) {
        Tile<size.value, 1> tile;
        for (int i = group; i < lesser(group + kGroup, inputs); ++i) {
          const Weight* column = weights + i * kWidth;
          prefetch(address_of(column) + size.value * kPrefetchBytes);
          tile.add(rows + size_t{1} * first * inputs + i, inputs, [&](int) { return column; });
        }
        tile.each([&](Floats sum, int r, int)
                      PACELINE_LAMBDA { store(sums + r * kWidth, load(sums + r * kWidth) + sum); });
      }
      epilogue(product, panel, first, size.value, sums);
    });
  }
}

}  // namespace
}  // namespace paceline
