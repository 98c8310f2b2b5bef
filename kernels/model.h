// A model and a step, as Python describes them to the native code.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "kernels.h"

namespace paceline {

// Everything that indexes memory is checked on its way in. Python sees a ValueError.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// A row for each token, in the checkpoint's own type, so that no further rounding touches it.
// Quantized rows are a matrix in a block format, which a tied output layer then shares.
struct Embedding {
  enum class Type { kBfloat16, kFloat16, kFloat32, kMatrix };
  Type type;
  const std::byte* data;
  size_t bytes;
  Matrix matrix = {};

  size_t value_bytes() const { return type == Type::kFloat32 ? 4 : 2; }

  bool has_shape(int tokens, int size) const {
    if (type != Type::kMatrix) return bytes == value_bytes() * tokens * size;
    return has_blocks(matrix.format) && !matrix.places && matrix.inputs == round_up(size, kGroup) &&
           matrix.panels == divide_up(tokens, kWidth);
  }
};

// The building blocks of models/description.py. Vectors are padded with zeros to whole `Floats`.

struct Norm {
  std::vector<float> weight;
  float eps;
  std::vector<float> bias = {};  // only a LayerNorm has one
};

struct Linear {
  Matrix matrix;
  std::vector<float> bias = {};  // laid out as the panels are, or empty
};

struct Rope {
  std::vector<float> frequencies;  // empty for a layer without rope
  float scale = 1;
};

// A mixer's shape is all that the layout of the cache depends on.

struct AttentionShape {
  int heads, kv_heads, head_dim;
  int window = kNoWindow;
  std::optional<int> kv_layer = {};  // whose keys and values it reads, if it has none of its own

  bool has_heads_and_window_of(const AttentionShape& other) const {
    return heads == other.heads && kv_heads == other.kv_heads && head_dim == other.head_dim &&
           window == other.window;
  }
};

struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;
};

struct ConvolutionShape {
  int channels, taps;
};

using MixerShape = std::variant<AttentionShape, DeltaShape, ConvolutionShape>;

struct QueryGrowth {
  float rate;
  int period;
};

struct SelfAttention {
  AttentionShape shape;
  float scale;
  Rope rope;
  Linear query_key_value;  // each of the three that it has is padded to whole panels
  Linear output;
  std::optional<Norm> query_norm = {}, key_norm = {}, value_norm = {};
  bool gated = false;
  bool keys_as_values = false;
  std::vector<float> sinks = {};  // or empty
  std::optional<QueryGrowth> query_growth = {};

  int query_stride() const { return shape.head_dim * (gated ? 2 : 1); }
};

struct GatedDeltaRule {
  DeltaShape shape;
  // Queries, keys and values; then gates; then betas; then steps. Each of the four is padded.
  Linear input;
  std::vector<float> convolution;  // [tap][channel]
  std::vector<float> step_bias, decay_rates;
  Norm norm;
  Linear output;
  bool tiled_values = false;
};

struct ShortConvolution {
  ConvolutionShape shape;
  Linear input;                    // input gates, output gates and values, each padded
  std::vector<float> convolution;  // [tap][channel]
  Linear output;
};

struct Mlp {
  int intermediate_size;
  Linear gate_up;  // their panels alternate
  Linear down;
  Activation activation = {};
};

struct Experts {
  Linear router;  // and in a panel after the experts' logits, that of the shared expert's gate
  std::vector<Mlp> experts;
  int experts_per_token;
  bool renormalize;
  std::optional<Mlp> shared = {};
  std::optional<Norm> router_norm = {};
  float router_scale = 1;
  std::vector<float> expert_scales = {};  // or empty
};

struct MlpAndExperts {
  Mlp mlp;
  Norm mlp_output_norm, experts_norm;
  Experts experts;
  Norm experts_output_norm;
};

struct PerLayerInput {
  Linear projection, gate, output;
  Norm output_norm;
};

struct PerLayerEmbedding {
  int size;  // of one layer's part of a row
  Embedding table;
  Norm norm;
  Activation activation;
};

using Mixer = std::variant<SelfAttention, GatedDeltaRule, ShortConvolution>;
using FeedForwardBlock = std::variant<Mlp, Experts, MlpAndExperts>;

struct Layer {
  Norm mixer_norm;
  Mixer mixer;
  Norm feed_forward_norm;
  FeedForwardBlock feed_forward;
  float residual_scale;
  std::optional<Norm> mixer_output_norm = {}, feed_forward_output_norm = {};
  std::optional<PerLayerInput> per_layer_input = {};
  float output_scale = 1;
};

struct Dense {
  int size;  // of its output
  Linear linear;
  Activation activation;
};

struct Pooling {
  enum class Mode { kFirst, kLast, kMean, kMax };
  Mode mode;
  std::vector<Dense> dense;
  bool normalize;
};

struct Model {
  int hidden_size, vocab_size;
  Embedding embedding;
  float embedding_scale;
  std::vector<Layer> layers;
  Norm final_norm;
  Linear output;  // empty if the model pools
  float logits_scale;
  std::optional<float> logits_cap = {};
  std::optional<PerLayerEmbedding> per_layer_embedding = {};
  std::optional<Pooling> pooling = {};
};

struct TextSelfAttention {
  int heads, head_dim;
  float scale;
  Linear query_key_value;  // each of the three is padded to whole panels
  Linear output;
};

struct PlainMlp {
  int intermediate_size;
  Linear up, down;
  Activation activation;
};

struct EncoderLayer {
  Norm attention_norm;
  TextSelfAttention attention;
  Norm mlp_norm;
  PlainMlp mlp;
};

// See `Encoder` in models/description.py.
struct EncoderModel {
  int hidden_size, vocab_size, position_count, type_count;
  Embedding embedding, positions, types;
  std::optional<int> padding_token;
  std::vector<EncoderLayer> layers;
  Norm final_norm;
  Pooling pooling;
};

std::vector<MixerShape> mixer_shapes(const Model& model);

// Throws unless every size is in range, and a layer that reuses keys and values can.
void check_shapes(const std::vector<MixerShape>& layers);

// Throws unless every block fits the model's sizes.
Model checked(Model model);
EncoderModel checked(EncoderModel model);

// How to pick a token. See `Draw` in records.py.
struct Draw {
  float temperature = 0, top_p = 1, min_p = 0;
  int top_k = 0;
  uint64_t seed = 0, choice = 0;
  float presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1;
  std::vector<std::pair<int, float>> logit_bias;
  std::vector<int> prompt, answer;  // filled in only when there is a penalty
  std::vector<uint8_t> allowed;     // a bit for each token, or empty for all
};

// What to read from the logits that follow one of a step's tokens.
struct Readout {
  int index = 0;     // of that token in the step
  int position = 0;  // of the next token in its sequence
  Draw draw;
  std::optional<int> given;  // the next token, if it is known and need only be scored
  std::optional<int> top;    // how many alternatives to report, if logprobs are wanted
  std::vector<int> labels;
};

struct Reading {
  int token = 0;
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
  std::vector<float> labels;
};

// See the classes of these names in records.py.

struct Window {
  int start = 0;
  std::vector<int> blocks = {};
};

struct Recurrence {
  std::vector<int> source = {};
  std::vector<std::pair<int, std::vector<int>>> targets = {};
};

struct Row {
  int start, count;
  std::vector<int> blocks;
  std::optional<Window> window = {};
  std::optional<Recurrence> recurrence = {};
};

struct Step {
  std::vector<int> tokens;  // of all the rows, one after another
  std::vector<Row> rows;
  std::vector<std::pair<int, int>> copies;
  std::vector<Readout> readouts;
};

// A row of an encoder's step. See `Pooled` in records.py.
struct Text {
  int count;
  int first_pooled = 0;
  std::optional<int> second_text = {};
};

struct TextStep {
  std::vector<int> tokens;  // of all the texts, one after another
  std::vector<Text> texts;
};

}  // namespace paceline
