// A model and a step, as Python describes them to the native code.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "formats.h"

namespace paceline {

// Everything that indexes memory is checked on its way in. Python sees a ValueError.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// A row for each token, in the checkpoint's own type, so that no quantization touches it.
struct Embedding {
  enum class Type { kBfloat16, kFloat16, kFloat32 };
  Type type;
  const std::byte* data;
  size_t bytes;

  size_t value_bytes() const { return type == Type::kFloat32 ? 4 : 2; }
};

// The building blocks of models/description.py. Vectors are padded with zeros to whole `Floats`.

struct Norm {
  std::vector<float> weight;
  float eps;
};

struct Rope {
  std::vector<float> frequencies;  // empty for a layer without rope
  float scale = 1;
};

struct HeadShape {
  int heads, kv_heads, head_dim;

  bool operator==(const HeadShape& other) const {
    return heads == other.heads && kv_heads == other.kv_heads && head_dim == other.head_dim;
  }
};

struct SelfAttention {
  HeadShape shape;
  float scale;
  Rope rope;
  Matrix query_key_value;   // each of the three is padded to whole panels
  std::vector<float> bias;  // of that product, or empty
  std::optional<Norm> query_norm, key_norm;
  Matrix output;
};

struct Mlp {
  int intermediate_size;
  Matrix gate_up;  // their panels alternate
  Matrix down;
};

struct Experts {
  Matrix router;
  std::vector<Mlp> experts;
  int experts_per_token;
  bool renormalize;
};

struct Layer {
  Norm mixer_norm;
  SelfAttention mixer;
  Norm feed_forward_norm;
  std::variant<Mlp, Experts> feed_forward;
  float residual_scale;
};

struct Model {
  int hidden_size, vocab_size;
  Embedding embedding;
  float embedding_scale;
  std::vector<Layer> layers;
  Norm final_norm;
  Matrix output;
  float logits_scale;
};

// Throws unless every block fits the model's sizes.
Model checked(Model model);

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

struct Row {
  int start, count;
  std::vector<int> blocks;
};

struct Step {
  std::vector<int> tokens;  // of all the rows, one after another
  std::vector<Row> rows;
  std::vector<std::pair<int, int>> copies;
  std::vector<Readout> readouts;
};

}  // namespace paceline
