#include "ggml.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "superblock.h"

namespace paceline {
namespace {

constexpr int kMaxExponent = 128 + 46;  // keeps MXFP4 below the 1e15 that other weights must be

Half half_at(const uint8_t* bytes) { return {uint16_t(bytes[0] | bytes[1] << 8)}; }

// ggml puts a run of codes in the low halves of its bytes, and the next run in the high halves.
void read_nibbles(const uint8_t* __restrict from, int run, int count, uint8_t* __restrict codes) {
  for (int done = 0; done < count; done += 2 * run, from += run) {
    for (int i = 0; i < run; ++i) {
      codes[done + i] = from[i] & 15;
      codes[done + run + i] = from[i] >> 4;
    }
  }
}

// Each of these reads one of ggml's blocks, as block `b` of a superblock or as all of it.

void read_q4_0(const uint8_t* from, int b, Superblock& out) {
  out.halves[b] = half_at(from);
  read_nibbles(from + 2, 16, kBlock, out.codes + b * kBlock);
}

void read_q5_0(const uint8_t* from, int b, Superblock& out) {
  out.halves[b] = half_at(from);
  uint8_t* codes = out.codes + b * kBlock;
  read_nibbles(from + 6, 16, kBlock, codes);
  for (int i = 0; i < kBlock; ++i) codes[i] |= (from[2 + i / 8] >> i % 8 & 1) << 4;
}

void read_q8_0(const uint8_t* from, int b, Superblock& out) {
  out.halves[b] = half_at(from);
  for (int i = 0; i < kBlock; ++i) out.codes[b * kBlock + i] = from[2 + i] ^ kWeightBias;
}

void read_mxfp4(const uint8_t* from, int b, Superblock& out) {
  out.bytes[b] = from[0];
  read_nibbles(from + 1, 16, kBlock, out.codes + b * kBlock);
}

// The last four scales and mins keep their top two bits above the first four's.
void read_scales_and_mins(const uint8_t* from, Superblock& out) {
  for (int kind = 0; kind < 2; ++kind) {
    out.halves[kind] = half_at(from + 2 * kind);
    for (int i = 0; i < 4; ++i) {
      const uint8_t early = from[4 + 4 * kind + i], late = from[12 + i] >> 4 * kind & 15;
      out.bytes[kind * kSuperblockBlocks + i] = early & 63;
      out.bytes[kind * kSuperblockBlocks + 4 + i] = late | early >> 6 << 4;
    }
  }
}

void read_q4_k(const uint8_t* from, int, Superblock& out) {
  read_scales_and_mins(from, out);
  read_nibbles(from + 16, 32, kSuperblock, out.codes);
}

void read_q5_k(const uint8_t* __restrict from, int, Superblock& out) {
  read_scales_and_mins(from, out);
  read_nibbles(from + 48, 32, kSuperblock, out.codes);
  for (int b = 0; b < kSuperblockBlocks; ++b) {
    for (int i = 0; i < kBlock; ++i) out.codes[b * kBlock + i] |= (from[16 + i] >> b & 1) << 4;
  }
}

void read_q6_k(const uint8_t* __restrict from, int, Superblock& out) {
  read_nibbles(from, 64, kSuperblock, out.codes);
  for (int b = 0; b < kSuperblockBlocks; ++b) {
    const uint8_t* high = from + 128 + b / 4 * kBlock;
    for (int i = 0; i < kBlock; ++i) out.codes[b * kBlock + i] |= (high[i] >> b % 4 * 2 & 3) << 4;
  }
  std::memcpy(out.bytes, from + 192, 16);
  out.halves[0] = half_at(from + 208);
}

void read_iq4_xs(const uint8_t* from, int, Superblock& out) {
  out.halves[0] = half_at(from);
  for (int b = 0; b < kSuperblockBlocks; ++b) {
    const int low = from[4 + b / 2] >> b % 2 * 4 & 15, high = from[2 + b / 4] >> b % 4 * 2 & 3;
    out.bytes[b] = (low | high << 4) - 32;
  }
  read_nibbles(from + 8, 16, kSuperblock, out.codes);
}

struct GgmlType {
  int weights, bytes;  // in one of its blocks
  void (*read)(const uint8_t* from, int b, Superblock& out);
};

GgmlType ggml_type(Format format) {
  switch (format) {
    case Format::kQ4_0:
    case Format::kIQ4_NL:
      return {kBlock, 18, read_q4_0};
    case Format::kQ5_0:
      return {kBlock, 22, read_q5_0};
    case Format::kQ8_0:
      return {kBlock, 34, read_q8_0};
    case Format::kMXFP4:
      return {kBlock, 17, read_mxfp4};
    case Format::kQ4_K:
      return {kSuperblock, 144, read_q4_k};
    case Format::kQ5_K:
      return {kSuperblock, 176, read_q5_k};
    case Format::kQ6_K:
      return {kSuperblock, 210, read_q6_k};
    case Format::kIQ4_XS:
      return {kSuperblock, 136, read_iq4_xs};
    default:
      return {1, 0, nullptr};
  }
}

bool has_usable_scales(const Superblock& block, Format format) {
  const auto finite = [](Half half) { return (half.bits & 0x7c00) != 0x7c00; };
  return std::all_of(block.halves, std::end(block.halves), finite) &&
         (format != Format::kMXFP4 ||
          *std::max_element(block.bytes, std::end(block.bytes)) <= kMaxExponent);
}

}  // namespace

size_t ggml_row_bytes(Format format, int columns) {
  const GgmlType type = ggml_type(format);
  return columns % type.weights ? 0 : size_t(columns / type.weights) * type.bytes;
}

bool pack_ggml(Format format, const uint8_t* rows, int count, int columns, std::byte* panel) {
  const GgmlType type = ggml_type(format);
  const int inputs = round_up(columns, kGroup);
  std::memset(panel, 0, panel_bytes(format, inputs));  // a scale of 0 gives weights of 0
  for (int output = 0; output < count; ++output) {
    for (int first = 0; first < columns; first += kSuperblock) {
      Superblock block{};
      for (int at = 0; at < std::min(kSuperblock, columns - first); at += type.weights) {
        type.read(rows, at / kBlock, block);
        rows += type.bytes;
      }
      if (!has_usable_scales(block, format)) return false;
      store_superblock(block, format, inputs, first, output, panel);
    }
  }
  return true;
}

}  // namespace paceline
