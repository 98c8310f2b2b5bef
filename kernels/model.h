// A model and a step, as Python describes them to the native code.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "formats.h"

namespace paceline {

// Everything that indexes memory is checked on its way in. Python sees a ValueError.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

struct Shape {
  int hidden_size, intermediate_size, heads, kv_heads, head_dim, vocab_size;
  float norm_eps;
  std::vector<float> rope_frequencies;
};

// A row for each token, in the checkpoint's own type, so that no quantization touches it.
struct Embedding {
  enum class Type { kBfloat16, kFloat16, kFloat32 };
  Type type;
  const std::byte* data;
  size_t bytes;

  size_t value_bytes() const { return type == Type::kFloat32 ? 4 : 2; }
};

// Vectors are padded with zeros to whole `Floats`. Those that a family lacks are empty.
struct Layer {
  std::vector<float> attention_norm;
  Matrix query_key_value;  // each of the three is padded to whole panels
  std::vector<float> query_key_value_bias, query_norm, key_norm;
  Matrix attention_output;
  std::vector<float> mlp_norm;
  Matrix gate_up;  // their panels alternate
  Matrix down;
};

struct Weights {
  Embedding embedding;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  Matrix output;
};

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
