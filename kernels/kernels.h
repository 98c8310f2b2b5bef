// The arithmetic of a step, as a table of functions for each instruction set.
//
// Every sum here has one order, whatever the number of rows, the tile or the thread. That is the
// whole reason why a request gets the same bits in any batch.
#pragma once

#include "formats.h"

namespace paceline {

// What a gate goes through before it multiplies a value, or a value on its own.
struct Activation {
  enum Kind {
    kSilu,
    kGelu,           // in its tanh form
    kClampedSwiglu,  // g * sigmoid(alpha * g) * (value + 1), where both are first held to `limit`
    kSigmoid,
    kIdentity,
    kExactGelu,
    kRelu,
    kTanh,
  };
  Kind kind = kSilu;
  float alpha = 1, limit = 0;
};

// What a product does with its outputs.
enum class Epilogue {
  kStore,
  kAdd,   // to what is there: a residual connection
  kGate,  // a panel of gate and the next, of up, give activation(gate) * up
};

// Some rows times some of a matrix's panels.
struct Product {
  Matrix matrix;
  int first_panel, end_panel;
  const std::byte* operands;
  int rows;
  Epilogue epilogue;
  float scale;  // of the sums, before the epilogue
  float* outputs;
  size_t output_stride;
  const float* bias = nullptr;  // added to the sums before they are scaled
  Activation activation = {};
};

// One head of one layer in the KV cache. In each block it holds keys as [value][position]
// and then values as [position][value], so that both of attention's products run along lanes.
//
// In 16 bits they are integers, which x86 multiplies twice as fast as floats. The outer index then
// counts Pairs. generic/pairs.h says how they are scaled.
struct CacheHead {
  std::byte* base;
  size_t block_bytes;
  bool half;  // 16 bits, or else float32
  int head_dim;
  int width;  // head_dim, rounded up to whole vectors
};

// Attention splits the positions into fixed segments, as flash decoding does, and merges their
// partial results in order. So the result is the same on one thread as on many.
constexpr int kSegment = 128;

// A partial result is `width` weighted values, not yet divided by the softmax's sum, followed by
// the largest score and that sum.
enum { kPartialMax, kPartialSum };
static constexpr int partial_floats(int width) { return width + kWidth; }

// The block that holds position p is blocks[(p / kWidth - first) * stride].
struct BlockTable {
  const int* blocks;
  int first, stride;
};

static constexpr int block_at(const BlockTable& table, int position) {
  return table.blocks[size_t(position / kWidth - table.first) * table.stride];
}

// A token sees itself and the `window` - 1 positions before it.
constexpr int kNoWindow = 1 << 30;
static constexpr int first_visible(int position, int window) {
  return position < window ? 0 : position - window + 1;
}

// Neighbouring tokens of one sequence, all in one segment, against one head of the cache.
struct Attention {
  CacheHead cache;
  BlockTable table;
  int window;
  const float* queries;  // [token][query head that shares this cache head][width]
  int position, tokens, queries_per_token;
  int first_segment, end_segment;
  float* partials;        // one for each query
  float* scratch;         // attention_scratch_floats
  const Attention* next;  // the task whose first keys this one prefetches
};

// For each query: its scores, its weights and itself as Pairs, and 8 single numbers.
static constexpr size_t attention_scratch_floats(int queries, int width) {
  return size_t(round_up(queries, kWidth)) * (kSegment + (kSegment + width) / 2 + 8);
}

// One head of an encoder: some of a text's queries against all of its keys and values.
struct TextAttention {
  const float *queries, *keys, *values;  // [token][head_dim], with no padding
  size_t stride;
  int tokens, head_dim;
  int first_query, end_query;
  float scale;
  bool in_integers;  // of 16 bits, as beside quantized weights
  float* outputs;    // [token][head_dim], with no padding
  size_t output_stride;
  float* scratch;  // text_attention_scratch_floats
};

// The keys and values, and for 16 queries themselves and their weights.
static constexpr size_t text_attention_scratch_floats(int tokens, int head_dim) {
  const size_t rows = round_up(tokens, kWidth);
  return (2 * rows + kWidth) * round_up(head_dim, kWidth) + kWidth * rows;
}

// The recurrent kernels take a few tokens of one sequence, and carry a state from `from` to `to`,
// which may be the same place. They go a token at a time, so a prompt and a single new token have
// the same order of sums.
constexpr int kRecurrentTokens = 32;
constexpr int kMaxTaps = 8;

// A causal convolution of each channel with its own weights. Its state is the last `taps` - 1
// inputs, as [vector of channels][input][kWidth].
struct Convolution {
  const float* from;
  float* to;
  int tokens, channels, taps;
  const float* inputs;  // [token][channel], with no padding
  size_t input_stride;
  const float* weights;  // [tap][channel], with no padding
  size_t weight_stride;
  bool silu;
  float* outputs;  // [token][channel]
  size_t output_stride;
};

// One head of the gated delta rule. Its state S maps keys to values, and lies as
// [vector of values][key_dim][kWidth]. For each token:
//
//   S *= decay;   S += key x (value - S key) * beta;   result = S query
struct DeltaRule {
  const float* from;
  float* to;
  int tokens, key_dim, value_dim;
  const float *queries, *keys;  // [token][key_dim]
  float* values;                // [token][value_dim]; the results take their place
  const float *decays, *betas;  // [token]
};

constexpr int kSumChunk = 256;

// Arrays of floats are padded to whole vectors unless they are said not to be.
struct Kernels {
  const char* name;

  // Packs 16 rows of `inputs` weights.
  void (*pack)(Format format, const float* rows, int inputs, std::byte* panel);
  // Quantizes a row of activations for a quantized matrix, and copies it for any other.
  void (*prepare_operand)(const Matrix& matrix, const float* row, std::byte* operand);
  void (*multiply)(const Product& product);

  // RMS norm of `size` values. The padding holds zeros.
  void (*rms_norm)(const float* row, const float* weights, int size, float epsilon, float* out);
  // Rotary embedding of a head's first 2 * `pairs` values, and then all of it times `scale`.
  // `cos_sin` is cosines, then sines. No padding.
  void (*rope)(const float* head, const float* cos_sin, int pairs, int head_dim, float scale,
               float* out);
  // out += row * scale
  void (*add_scaled)(const float* row, int size, float scale, float* out);
  // values *= activation(gates). No padding.
  void (*apply_gate)(const Activation& activation, const float* gates, int size, float* values);
  // values = cap * tanh(values / cap)
  void (*soft_cap)(float* values, int size, float cap);
  void (*store_kv)(const CacheHead& cache, int block, int slot, const float* key,
                   const float* value);
  void (*attend)(const Attention& attention);
  // Merges `count` partials into the first, and writes its `width` values divided by its sum.
  void (*merge_partials)(float* partials, int count, size_t stride, int width, float* out);

  void (*convolve)(const Convolution& convolution);
  void (*delta_rule)(const DeltaRule& rule);

  float (*maximum)(const float* values, int count);
  // out = exp((values - shift) * scale), where no value is above `shift`.
  void (*exponentiate)(const float* values, int count, float shift, float scale, float* out);
  // The sum of the values that reach `floor`, in all and for each chunk.
  double (*sum_at_least)(const float* values, int count, float floor, float* chunk_sums);

  // LayerNorm of `size` values, in place. The padding holds zeros.
  void (*layer_norm)(const float* weights, const float* biases, int size, float epsilon,
                     float* values);
  // values = activation(values)
  void (*activate)(const Activation& activation, int size, float* values);
  void (*attend_within_text)(const TextAttention& attention);
  // For int8: an operand of what `prepare_operand` rounds away from the same row.
  void (*prepare_remainder)(const Matrix& matrix, const float* row, std::byte* operand);

  // For the benchmarks' roofline. They return something so that they cannot be optimised away.
  int (*only_read)(const std::byte* data, size_t bytes);
  int (*only_multiply)(int64_t multiply_adds);
};

// The tables that this CPU can run, fastest first, ending with a null.
const Kernels* const* supported_kernels();

}  // namespace paceline
