#include "per_layer_inputs.h"

#include <cmath>

#include "../embedding.h"

namespace paceline {

void PerLayerInputs::begin_step(const std::vector<int>& tokens, const Rows<float>& embedded) {
  const PerLayerEmbedding& embedding = *model_.per_layer_embedding;
  embedded_.reserve(tokens.size(), embedded.stride());
  looked_up_.reserve(tokens.size(), model_.layers.size() * embedding.size);
  scratch_.reserve(work_.pool.threads(), round_up(model_.hidden_size, kGroup));
  work_.for_each_row(tokens.size(), [&](int token, int) {
    std::copy_n(embedded[token], embedded.stride(), embedded_[token]);
    read_embedding(embedding.table, tokens[token], looked_up_.stride(), looked_up_[token]);
  });
}

void PerLayerInputs::run(int layer, const Rows<float>& hidden, const std::vector<int>& kept,
                         const Residual& residual) {
  const PerLayerEmbedding& embedding = *model_.per_layer_embedding;
  const PerLayerInput& block = *model_.layers[layer].per_layer_input;
  const int tokens = kept.size(), size = embedding.size, hidden_size = model_.hidden_size;
  const auto project = [&](const Linear& linear, Rows<float>& outputs, float scale, auto row) {
    outputs.reserve(tokens, block.output.matrix.inputs);
    work_.prepare_operand(linear, tokens, hidden_size, [&](int token, int thread) {
      std::copy_n(row(token), hidden_size, scratch_[thread]);
      return scratch_[thread];
    });
    work_.multiply(linear, tokens, {Epilogue::kStore, outputs, scale});
  };
  project(block.projection, projected_, 1 / std::sqrt(float(hidden_size)),
          [&](int token) { return embedded_[kept[token]]; });
  project(block.gate, gates_, 1, [&](int token) { return hidden[token]; });

  const float table_scale = std::sqrt(float(size)), sum_scale = std::sqrt(0.5f);
  work_.prepare_operand(block.output, tokens, size, [&](int token, int) {
    float* values = projected_[token];
    const float* looked_up = looked_up_[kept[token]] + layer * size;
    work_.kernels.rms_norm(values, embedding.norm.weight.data(), size, embedding.norm.eps, values);
    for (int i = 0; i < size; ++i) values[i] = (values[i] + looked_up[i] * table_scale) * sum_scale;
    work_.kernels.apply_gate(embedding.activation, gates_[token], size, values);
    return values;
  });
  work_.multiply(block.output, tokens, {Epilogue::kAdd, residual.rows, residual.scale});
}

}  // namespace paceline
