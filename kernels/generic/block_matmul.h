// Rows of activations times a matrix in a block format (formats.h).
//
// It goes a superblock at a time: the scales are turned into floats, and then every tile of rows
// passes over the codes. A few rows cut the codes out of their words as they go. Many rows have
// them unpacked to bytes once. The integer sums are exact, so both ways give the same bits.
#pragma once

#include "matmul.h"

namespace paceline {
namespace {

constexpr int kRowsAtOnce = 96;  // their sums lie on the stack
constexpr int kMinRowsToUnpack = 3 * Int8::kRows;

struct SuperblockScales {
  alignas(kCacheLine) float scales[2 * kSuperblockBlocks][kWidth];
  alignas(kCacheLine) float biases[2 * kSuperblockBlocks][kWidth];
};

// Word `index` of the outputs in part `p` of a panel.
PACELINE_INLINE BitVector word_at(const std::byte* words, int index, int p) {
  return read<BitVector>(words + index * kQuadBytes + p * sizeof(BitVector));
}

PACELINE_INLINE Vector signed_byte(BitVector word, int byte) {
  return __builtin_convertvector(IntVector(word << (24 - 8 * byte)) >> 24, Vector);
}

PACELINE_INLINE void read_scales(BlockLayout layout, const std::byte* header, int blocks,
                                 SuperblockScales& out) {
  const auto* halves = reinterpret_cast<const Half*>(header);
  const Floats minus_zero = broadcast(-layout.zero);
  const auto set = [&](int i, Floats scale) PACELINE_LAMBDA {
    store(out.scales[i], scale);
    store(out.biases[i], scale * minus_zero);
  };
  const auto set_from_bytes = [&](const std::byte* words, auto scale_of) PACELINE_LAMBDA {
    for (int w = 0; w * kQuad < blocks * scales_per_block(layout.codes); ++w) {
      PACELINE_UNROLL
      for (int byte = 0; byte < kQuad; ++byte) {
        set(w * kQuad + byte, PACELINE_EACH(scale_of(word_at(words, w, p), byte, p)));
      }
    }
  };
  if (layout.scales == Scales::kHalves) {
    for (int b = 0; b < blocks; ++b) set(b, load(halves + b * kWidth));
  } else if (layout.scales == Scales::kExponents) {
    set_from_bytes(header, [](BitVector word, int byte, int) PACELINE_LAMBDA {
      return Vector((word >> 8 * byte & 0xff) << 23) * 0.5f;
    });
  } else if (layout.scales == Scales::kBytes) {
    const Floats unit = load(halves);
    set_from_bytes(header + kUnitBytes, [&](BitVector word, int byte, int p) PACELINE_LAMBDA {
      return signed_byte(word, byte) * unit.part[p];
    });
  } else {
    const Floats units[2] = {load(halves), Floats{} - load(halves + kWidth)};
    PACELINE_UNROLL
    for (int q = 0; q < 4; ++q) {
      BitVector quad[kParts];
      PACELINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        quad[p] = codes_of_quad<6>(kMinsQuads[q], [&](int w) PACELINE_LAMBDA {
          return word_at(header + 2 * kUnitBytes, w, p);
        });
      }
      float* to = q < 2 ? out.scales[q * kQuad] : out.biases[(q - 2) * kQuad];
      PACELINE_UNROLL
      for (int byte = 0; byte < kQuad; ++byte) {
        store(to + byte * kWidth, PACELINE_EACH(signed_byte(quad[p], byte)) * units[q / 2]);
      }
    }
  }
}

// Codes as a panel stores them.
template <Codes kCodes>
struct Stored {
  static constexpr int kWords = stored_bits(kCodes), kScales = scales_per_block(kCodes);
  // Of the codes that are multiplied, which a table makes wider than those that are stored.
  static constexpr int kBits = kCodes == Codes::kNonLinear ? 8
                               : kCodes == Codes::kFloat4  ? 5
                                                           : kWords;

  static PACELINE_INLINE BitVector quad(const std::byte* block, int q, int p) {
    const BitVector codes =
        codes_of_quad<kWords>(q, [&](int w) PACELINE_LAMBDA { return word_at(block, w, p); });
    if constexpr (kCodes == Codes::kNonLinear) return look_up(kNonLinearCodes, codes);
    if constexpr (kCodes == Codes::kFloat4) return look_up(kFloat4Codes, codes);
    return codes;
  }
};

// The same codes, a byte each.
template <int kCodeBits, int kScalesPerBlock>
struct Unpacked {
  static constexpr int kWords = kBlockQuads, kScales = kScalesPerBlock, kBits = kCodeBits;

  static PACELINE_INLINE BitVector quad(const std::byte* block, int q, int p) {
    return word_at(block, q, p);
  }
};

// How to multiply codes of kBits. Their sums are widened after each run of kRun quads.
template <int kBits>
struct Dot : Int8 {
  static constexpr int kRun = kBlockQuads;
  static PACELINE_INLINE Weights weights(BitVector codes) { return from_codes(codes); }
  static PACELINE_INLINE Sums start(const QuantizedBlock&) { return Sums{}; }
};

// These sums have kWeightBias taken off already, so they need no bias.
template <>
struct Dot<8> : FullRangeInt8 {
  static constexpr int kRun = kQuadsPerRun > kChainQuads ? kBlockQuads : 1;
  static PACELINE_INLINE Weights weights(BitVector codes) {
    return load(reinterpret_cast<const std::byte*>(&codes));
  }
  static PACELINE_INLINE Sums start(const QuantizedBlock& block) { return begin(block, 0); }
};

// Exact integer products of the quads that share scale `half` of a block.
template <class Source, int kRows>
PACELINE_INLINE void multiply_codes(const std::byte* block, int half, const QuantizedBlock* rows,
                                    size_t row_stride, IntVector (&totals)[kRows][kParts]) {
  using Product = Dot<Source::kBits>;
  constexpr int kQuads = kBlockQuads / Source::kScales;
  constexpr int kRun = Product::kRun < kQuads ? Product::kRun : kQuads;
  typename Product::Sums sums[kRows][kParts] = {};
  PACELINE_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    const int q = half * kQuads + i;
    typename Product::Weights weights[kParts];
    PACELINE_UNROLL
    for (int p = 0; p < kParts; ++p) weights[p] = Product::weights(Source::quad(block, q, p));
    PACELINE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const QuantizedBlock& row = rows[r * row_stride];
      const IntVector quad = broadcast_word(row.values + q * kQuad);
      PACELINE_UNROLL
      for (int p = 0; p < kParts; ++p) {
        sums[r][p] = Product::add(i % kRun ? sums[r][p] : Product::start(row), weights[p], quad);
        if (i % kRun == kRun - 1) totals[r][p] += Product::end(sums[r][p]);
      }
    }
  }
}

// What every tile of rows needs of one superblock.
struct Pass {
  const SuperblockScales& scales;
  int blocks;
  size_t row_stride;
  uintptr_t ahead;  // the next weights to prefetch
  int ahead_step;   // bytes for each block that a tile computes
};

template <class Source, int kRows>
__attribute__((noinline)) void add_superblock(const std::byte* codes, const Pass pass,
                                              const QuantizedBlock* rows, float* sums) {
  uintptr_t ahead = pass.ahead;
  for (int b = 0; b < pass.blocks; ++b, ++rows, codes += Source::kWords * kQuadBytes) {
    for (int line = 0; line < pass.ahead_step; line += kCacheLine) prefetch(ahead + line);
    ahead += pass.ahead_step;
    PACELINE_UNROLL
    for (int half = 0; half < Source::kScales; ++half) {
      IntVector totals[kRows][kParts] = {};
      multiply_codes<Source, kRows>(codes, half, rows, pass.row_stride, totals);
      const Floats scales = load(pass.scales.scales[b * Source::kScales + half]);
      const Floats biases = load(pass.scales.biases[b * Source::kScales + half]);
      PACELINE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const QuantizedBlock& row = rows[r * pass.row_stride];
        const Floats total = PACELINE_EACH(__builtin_convertvector(totals[r][p], Vector));
        Floats sum = load(sums + r * kWidth);
        if constexpr (Source::kBits < 8) {
          const float inputs = Source::kScales == 1 ? row.sum : row.half_sums[half];
          sum = multiply_add(biases, broadcast(inputs), sum);
        }
        store(sums + r * kWidth, multiply_add(total, scales * broadcast(row.scale), sum));
      }
    }
  }
}

template <class Source>
PACELINE_INLINE void unpack(const std::byte* codes, int blocks, std::byte* out) {
  for (int b = 0; b < blocks; ++b, codes += Source::kWords * kQuadBytes) {
    PACELINE_UNROLL
    for (int i = 0; i < kBlockQuads * kParts; ++i, out += sizeof(BitVector)) {
      write(out, Source::quad(codes, i / kParts, i % kParts));
    }
  }
}

// The tiles share the prefetching of a later superblock, so that memory is read at an even pace.
template <Codes kCodes>
void multiply_panel(BlockLayout layout, const std::byte* panel, int inputs,
                    const QuantizedBlock* rows, int count, float* sums) {
  using Source = Stored<kCodes>;
  using Bytes = Unpacked<Source::kBits, Source::kScales>;
  const int all_blocks = inputs / kBlock, tiles = divide_up(count, Int8::kRows);
  const int bytes = superblock_bytes(layout), step = divide_up(bytes, tiles * kSuperblockBlocks);
  SuperblockScales scales;
  alignas(kCacheLine) std::byte unpacked[kSuperblock * kWidth];
  for (int first = 0; first < all_blocks; first += kSuperblockBlocks, panel += bytes) {
    const int blocks = lesser(kSuperblockBlocks, all_blocks - first);
    const std::byte* codes = panel + header_bytes(layout, blocks);
    read_scales(layout, panel, blocks, scales);
    Pass pass{scales, blocks, size_t(all_blocks), address_of(panel) + bytes, step};
    const auto add = [&](auto source, const std::byte* from, auto size, int row) PACELINE_LAMBDA {
      add_superblock<decltype(source), size.value>(from, pass, rows + row * pass.row_stride + first,
                                                   sums + row * kWidth);
      pass.ahead += step * kSuperblockBlocks;
    };
    int row = 0;
    if (kCodes != Codes::k8 && count >= kMinRowsToUnpack) {
      unpack<Source>(codes, blocks, unpacked);
      for (; row + Int8::kRows <= count; row += Int8::kRows) {
        add(Bytes{}, unpacked, Size<Int8::kRows>{}, row);
      }
    }
    in_tiles<Int8::kRows>(
        row, count, [&](auto size, int at) PACELINE_LAMBDA { add(Source{}, codes, size, at); });
  }
}

void multiply_blocks(const Product& product) {
  constexpr decltype(&multiply_panel<Codes::k4>) kForCodes[] = {
      multiply_panel<Codes::k4>, multiply_panel<Codes::k5>,         multiply_panel<Codes::k6>,
      multiply_panel<Codes::k8>, multiply_panel<Codes::kNonLinear>, multiply_panel<Codes::kFloat4>};
  const Matrix& matrix = product.matrix;
  const size_t bytes = panel_bytes(matrix.format, matrix.inputs);
  const auto* operands = reinterpret_cast<const QuantizedBlock*>(product.operands);
  alignas(kCacheLine) float sums[kRowsAtOnce * kWidth];
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    const PanelPlace* place = matrix.places ? matrix.places + panel : nullptr;
    const BlockLayout layout = layout_of(place ? Format(place->format) : matrix.format);
    const std::byte* data = matrix.data + (place ? place->offset : panel * bytes);
    for (int first = 0; first < product.rows; first += kRowsAtOnce) {
      const int count = lesser(kRowsAtOnce, product.rows - first);
      for (int r = 0; r < count; ++r) store(sums + r * kWidth, Floats{});
      kForCodes[int(layout.codes)](layout, data, matrix.inputs,
                                   operands + size_t{1} * first * (matrix.inputs / kBlock), count,
                                   sums);
      epilogue(product, panel, first, count, sums);
    }
  }
}

}  // namespace
}  // namespace paceline
