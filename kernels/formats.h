// How weights and activations lie in memory. Every instruction set reads the same formats.
//
// A matrix is a run of panels. A panel holds 16 outputs side by side, so that a vector's lanes are
// outputs and no product ends in a sum across lanes.
//
//   float32, bfloat16   [input][16 outputs]
//   int8                [group][16 scales, bfloat16], then [group][quad][16 outputs][4 inputs]
//   block formats       [superblock]: its scales, then [block][word][16 outputs][4 bytes]
//
// In int8, each group of 64 inputs has one scale, and a quad is 4 neighbouring inputs, which one
// dot-product instruction takes together. Weights and activations both go through a Hadamard
// transform first. That leaves their products as they were, but spreads an outlier over
// its whole group, so that it no longer sets a scale that rounds its neighbours to zero.
//
// In a block format, a weight is `code * scale + bias`, with a scale and a bias for each block of
// 32 inputs. That holds ggml's types exactly. Their weights are rounded already and cannot be
// rotated, so activations get a scale for each block too, which keeps an outlier's harm small.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paceline {

// Part of the name of cached weights. Raise it with any change to their layout.
constexpr int kFormatVersion = 2;

constexpr int kWidth = 16;  // outputs in a panel, positions in a cache block, lanes in `Floats`
constexpr int kGroup = 64;
constexpr int kQuad = 4;
constexpr int kQuadBytes = kWidth * kQuad;
constexpr int kCacheLine = 64;

struct Half {
  uint16_t bits;
};

// Two 16-bit integers, which one dot-product instruction takes together.
struct Pair {
  int16_t first, second;
};

struct Bfloat {
  uint16_t bits;
};

// The block formats begin at kQ4_0. Most have the name of the ggml type that they hold.
enum class Format {
  kInt8,
  kBfloat16,
  kFloat32,
  kQ4_0,
  kQ5_0,
  kQ8_0,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4,
  kInt4,
  kInt5,
};

class InputSamples;

struct PanelPlace {
  int64_t offset;  // from the matrix's data
  int64_t format;
};

struct Matrix {
  Format format;
  int inputs;  // a multiple of kGroup; the padding holds zeros
  int panels;
  const std::byte* data;
  // Only for a matrix that fuses tensors of several block formats, which all take one operand.
  const PanelPlace* places = nullptr;
  // A block format is rotated if it has these. Activations are multiplied by them before the
  // Hadamard transform, and weights were divided, so an input that matters has finer weights.
  const float* input_scales = nullptr;
  InputSamples* samples = nullptr;  // where to record its operands, while int4 is being packed
};

// CPUs without a dot-product instruction are 1.5 times as fast if they accumulate in 16 bits. One
// 16-bit lane accumulates a chain of 16 products: the first or the second pair from each of 8
// quads. By Cauchy-Schwarz that sum is at most the L2 norm of its activations times that of its
// weights, so the scales keep those norms below the two limits here, and the sum cannot overflow.
// Rounding 16 values to integers can add 2 to a norm.
constexpr int kChainQuads = 8;
constexpr int kMaxActivationNorm = 153;
constexpr int kMaxWeightNorm = 209;
static_assert((kMaxActivationNorm + 2) * (kMaxWeightNorm + 2) <= INT16_MAX);

// x86 multiplies unsigned bytes by signed ones, so weights are stored with 128 added. That makes
// a product too large by 128 times the activations' sum, so accumulators start at minus that much:
// the offsets below.
constexpr int kWeightBias = 128;

struct QuantizedGroup {
  int8_t values[kGroup];
  uint16_t chain_offsets[2][2];  // [half of the group][pair], modulo 2^16
  int32_t offset;                // for the whole group
  float scale;
};

constexpr int kBlock = 32;
constexpr int kBlockQuads = kBlock / kQuad;
constexpr int kSuperblock = 256;  // the last one of a panel may be shorter
constexpr int kSuperblockBlocks = kSuperblock / kBlock;

// A block format is a kind of code and a kind of scale. There is a kernel for each kind of code.
enum class Codes {
  k4,
  k5,
  k6,          // these have a scale for each half of a block
  k8,          // with kWeightBias added
  kNonLinear,  // 4 bits that pick one of kNonLinearCodes
  kFloat4,     // or of kFloat4Codes
};

// IQ4's levels plus kWeightBias, and twice the values of a 4-bit float plus 12.
constexpr uint8_t kNonLinearCodes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                         129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kFloat4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// What a superblock begins with. Bytes lie as [word][16 outputs][4 bytes], like codes.
enum class Scales {
  kHalves,     // a float16 for each block
  kExponents,  // a byte e for each block, for 2^(e - 128)
  kBytes,      // a float16 unit, then a signed byte for each scale
  kWithMins,   // two float16 units, then 6 bits for each block's scale and for minus its bias
};

struct BlockLayout {
  Codes codes;
  Scales scales;
  int zero;  // the code of a weight of 0, unless the biases are stored
};

// Codes below 8 bits also accumulate in 16-bit lanes, a chain for each scale. For 6-bit codes that
// is a pair from each of 4 quads. The scale of the activations keeps the positive ones in such a
// chain from adding up to more than this, and the negative ones too, which it seldom has to do.
// Rounding can add 4. The chain of 5-bit codes is twice as long, and they are half as large.
constexpr int kMaxOneSidedSum = 516;
static_assert((kMaxOneSidedSum + 4) * 63 <= INT16_MAX);

struct QuantizedBlock {
  int8_t values[kBlock];
  float scale;
  float sum, half_sums[2];  // of the values times the scale, for the weights' biases
  int32_t offset;           // as in QuantizedGroup
};

// These are static because files built for different CPUs must not share a copy.

static constexpr int divide_up(int size, int unit) { return (size + unit - 1) / unit; }
static constexpr int round_up(int size, int unit) { return divide_up(size, unit) * unit; }

static constexpr bool has_blocks(Format format) { return format >= Format::kQ4_0; }

static constexpr BlockLayout layout_of(Format format) {
  switch (format) {
    case Format::kQ4_0:
      return {Codes::k4, Scales::kHalves, 8};
    case Format::kQ5_0:
      return {Codes::k5, Scales::kHalves, 16};
    case Format::kQ4_K:
      return {Codes::k4, Scales::kWithMins, 0};
    case Format::kQ5_K:
      return {Codes::k5, Scales::kWithMins, 0};
    case Format::kQ6_K:
      return {Codes::k6, Scales::kBytes, 32};
    case Format::kIQ4_NL:
      return {Codes::kNonLinear, Scales::kHalves, kWeightBias};
    case Format::kIQ4_XS:
      return {Codes::kNonLinear, Scales::kBytes, kWeightBias};
    case Format::kMXFP4:
      return {Codes::kFloat4, Scales::kExponents, 12};
    case Format::kInt4:
      return {Codes::k4, Scales::kBytes, 8};
    case Format::kInt5:
      return {Codes::k5, Scales::kBytes, 16};
    default:
      return {Codes::k8, Scales::kHalves, kWeightBias};
  }
}

// A block's codes take this many words for each output.
static constexpr int stored_bits(Codes codes) {
  return codes == Codes::k8 ? 8 : codes == Codes::k6 ? 6 : codes == Codes::k5 ? 5 : 4;
}

static constexpr int scales_per_block(Codes codes) { return codes == Codes::k6 ? 2 : 1; }

// A block's first quads lie in the low bits of its words' bytes. The other quads are cut from the
// spare high bits, taken word after word. This is how far to shift `word` for its part of such a
// quad, or 0 if it has none.
static constexpr int spare_shift(int bits, int quad, int word) {
  const int shift = (quad - bits + 1) * bits - word * (8 - bits);
  return shift > 0 && shift < 8 ? shift : 0;
}

// The four codes of a quad, a byte each, from word(0), word(1)... The shifts bring low bits along.
// Masking each would cost time, so whoever stores the high bits flips them to cancel those.
template <int kBits, class Word>
static inline __attribute__((always_inline)) auto codes_of_quad(int quad, Word word) {
  constexpr uint32_t kMask = ((1u << kBits) - 1) * 0x01010101u;
  if (quad < kBits) return word(quad) & kMask;
  decltype(word(0)) codes{};
#pragma GCC unroll 8
  for (int w = 0; w < kBits; ++w) {
    if (const int shift = spare_shift(kBits, quad, w)) codes ^= word(w) >> shift;
  }
  return codes & kMask;
}

// Scales::kWithMins is half a block of 6-bit codes: two quads of scales and then two of mins.
constexpr int kMinsQuads[4] = {0, 1, 2, 6};
constexpr int kUnitBytes = kWidth * sizeof(Half);

static constexpr int header_bytes(BlockLayout layout, int blocks) {
  const int bytes = divide_up(blocks * scales_per_block(layout.codes), kQuad) * kQuadBytes;
  switch (layout.scales) {
    case Scales::kHalves:
      return blocks * kUnitBytes;
    case Scales::kExponents:
      return bytes;
    case Scales::kBytes:
      return kUnitBytes + bytes;
    default:
      return 2 * kUnitBytes + 3 * kQuadBytes;
  }
}

static constexpr size_t superblock_bytes(BlockLayout layout, int blocks = kSuperblockBlocks) {
  return blocks ? header_bytes(layout, blocks) + blocks * stored_bits(layout.codes) * kQuadBytes
                : 0;
}

static constexpr size_t scale_bytes(int inputs) {
  return round_up(inputs / kGroup * kWidth * sizeof(Bfloat), kCacheLine);
}

static constexpr size_t panel_bytes(Format format, int inputs) {
  if (has_blocks(format)) {
    return inputs / kSuperblock * superblock_bytes(layout_of(format)) +
           superblock_bytes(layout_of(format), inputs % kSuperblock / kBlock);
  }
  const size_t weights = size_t{kWidth} * inputs;
  if (format == Format::kInt8) return scale_bytes(inputs) + weights;
  return weights * (format == Format::kBfloat16 ? sizeof(Bfloat) : sizeof(float));
}

// One row of activations, in the form that a product with a matrix of this format reads.
static constexpr size_t operand_bytes(Format format, int inputs) {
  if (has_blocks(format)) return inputs / kBlock * sizeof(QuantizedBlock);
  return format == Format::kInt8 ? inputs / kGroup * sizeof(QuantizedGroup)
                                 : inputs * sizeof(float);
}

}  // namespace paceline
