#include "superblock.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace paceline {
namespace {

uint32_t word_in(const void* bytes) {
  uint32_t word;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// The inverse of codes_of_quad.
template <int kBits>
void pack_block(const uint8_t* codes, uint32_t* words) {
  constexpr uint32_t kSpare = (0xffu << kBits & 0xff) * 0x01010101u;
  for (int w = 0; w < kBits; ++w) words[w] = word_in(codes + w * kQuad);
#pragma GCC unroll 8
  for (int q = kBits; q < kBlockQuads; ++q) {
    const uint32_t wrong =
        word_in(codes + q * kQuad) ^ codes_of_quad<kBits>(q, [&](int w) { return words[w]; });
#pragma GCC unroll 8
    for (int w = 0; w < kBits; ++w) {
      const int shift = spare_shift(kBits, q, w);
      const uint32_t in_own_byte = (0xffu << shift & 0xff) * 0x01010101u;
      if (shift) words[w] |= wrong << shift & in_own_byte & kSpare;
    }
  }
}

template <int kBits>
void unpack_block(const uint32_t* words, uint8_t* codes) {
  for (int q = 0; q < kBlockQuads; ++q) {
    const uint32_t quad = codes_of_quad<kBits>(q, [&](int w) { return words[w]; });
    std::memcpy(codes + q * kQuad, &quad, kQuad);
  }
}

// Where one output's part of a superblock lies, in bytes from the start of the panel.
struct Places {
  Places(Format format, int inputs, int first, int output)
      : layout(layout_of(format)),
        blocks(std::min(kSuperblock, inputs - first) / kBlock),
        bits(stored_bits(layout.codes)) {
    const int units[] = {blocks, 0, 1, 2};  // for each kind of Scales
    const size_t start = first / kSuperblock * superblock_bytes(layout);
    half_count = units[int(layout.scales)];
    word_count = (header_bytes(layout, blocks) - half_count * kUnitBytes) / kQuadBytes;
    halves = start + output * sizeof(Half);
    words = start + half_count * kUnitBytes + output * kQuad;
  }

  size_t half(int index) const { return halves + index * kUnitBytes; }
  size_t scale_word(int index) const { return words + index * kQuadBytes; }
  size_t code_word(int block, int index) const {
    return scale_word(word_count + block * bits + index);
  }

  BlockLayout layout;
  int blocks, bits, half_count, word_count;
  size_t halves, words;
};

Superblock load_superblock(const Places& places, const std::byte* panel) {
  Superblock out{};
  uint32_t words[kBlockQuads] = {};
  for (int i = 0; i < places.half_count; ++i) {
    std::memcpy(&out.halves[i], panel + places.half(i), sizeof(Half));
  }
  for (int w = 0; w < places.word_count; ++w) words[w] = word_in(panel + places.scale_word(w));
  if (places.layout.scales == Scales::kWithMins) {
    words[3] = codes_of_quad<6>(kMinsQuads[3], [&](int w) { return words[w]; });
    for (int w = 0; w < 3; ++w) words[w] &= 0x3f3f3f3f;
  }
  std::memcpy(out.bytes, words, sizeof out.bytes);
  const int bits = places.bits;
  const auto unpack = bits == 4   ? unpack_block<4>
                      : bits == 5 ? unpack_block<5>
                      : bits == 6 ? unpack_block<6>
                                  : unpack_block<8>;
  for (int b = 0; b < places.blocks; ++b) {
    for (int w = 0; w < bits; ++w) words[w] = word_in(panel + places.code_word(b, w));
    unpack(words, out.codes + b * kBlock);
  }
  return out;
}

float scale_of(const Superblock& block, Scales scales, int index) {
  if (scales == Scales::kHalves) return to_float(block.halves[index]);
  if (scales == Scales::kExponents) return std::ldexp(1.0f, block.bytes[index] - 128);
  return to_float(block.halves[0]) * int8_t(block.bytes[index]);
}

}  // namespace

void store_superblock(const Superblock& from, Format format, int inputs, int first, int output,
                      std::byte* panel) {
  const Places places(format, inputs, first, output);
  uint32_t words[kBlockQuads];
  for (int i = 0; i < places.half_count; ++i) {
    std::memcpy(panel + places.half(i), &from.halves[i], sizeof(Half));
  }
  std::memcpy(words, from.bytes, sizeof from.bytes);
  if (places.layout.scales == Scales::kWithMins) {
    uint8_t codes[kBlock] = {};
    for (int q = 0; q < 4; ++q) std::memcpy(codes + kMinsQuads[q] * kQuad, words + q, kQuad);
    pack_block<6>(codes, words);
  }
  for (int w = 0; w < places.word_count; ++w)
    std::memcpy(panel + places.scale_word(w), words + w, kQuad);
  const int bits = places.bits;
  const auto pack = bits == 4   ? pack_block<4>
                    : bits == 5 ? pack_block<5>
                    : bits == 6 ? pack_block<6>
                                : pack_block<8>;
  for (int b = 0; b < places.blocks; ++b) {
    pack(from.codes + b * kBlock, words);
    for (int w = 0; w < bits; ++w) std::memcpy(panel + places.code_word(b, w), words + w, kQuad);
  }
}

void read_superblock(Format format, int inputs, int first, int output, const std::byte* panel,
                     float* out) {
  const Places places(format, inputs, first, output);
  const auto [codes, scales, zero] = places.layout;
  const Superblock block = load_superblock(places, panel);
  const uint8_t* table = codes == Codes::kNonLinear ? kNonLinearCodes
                         : codes == Codes::kFloat4  ? kFloat4Codes
                                                    : nullptr;
  const int span = kBlock / scales_per_block(codes);
  for (int s = 0; s * span < places.blocks * kBlock; ++s) {
    const float scale = scale_of(block, scales, s);
    const float min = scales == Scales::kWithMins
                          ? to_float(block.halves[1]) * block.bytes[kSuperblockBlocks + s]
                          : 0;
    for (int i = s * span; i < (s + 1) * span; ++i) {
      out[i] = scale * ((table ? table[block.codes[i]] : block.codes[i]) - zero) - min;
    }
  }
}

float to_float(Half half) {
  const int exponent = half.bits >> 10 & 0x1f, fraction = half.bits & 0x3ff;
  if (exponent == 0x1f) return NAN;
  const float size =
      exponent == 0 ? fraction * 0x1p-24f : (fraction + 0x400) * 0x1p-25f * float(1 << exponent);
  return half.bits >> 15 ? -size : size;
}

}  // namespace paceline
