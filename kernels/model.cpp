#include "model.h"

namespace paceline {
namespace {

int panels_for(int outputs) { return divide_up(outputs, kWidth); }

void check_size(int size) {
  require(size > 0 && size <= 1 << 24, "a size of the model is out of range");
}

void check_matrix(const Matrix& matrix, int inputs, int panels) {
  require(matrix.inputs == round_up(inputs, kGroup) && matrix.panels == panels,
          "a matrix does not have the shape that the model implies");
}

void check_vector(const std::vector<float>& vector, int size) {
  require(vector.size() == size_t(round_up(size, kWidth)),
          "a vector does not have the size that the model implies");
}

void check_block(const SelfAttention& attention, int hidden) {
  const auto [heads, kv_heads, head_dim] = attention.shape;
  for (const int size : {heads, kv_heads, head_dim}) {
    require(size > 0 && size <= 1 << 12, "a size of the model's heads is out of range");
  }
  require(heads % kv_heads == 0, "kv_heads must divide heads");
  require(attention.rope.frequencies.size() * 2 <= size_t(head_dim),
          "there are more rotary frequencies than pairs in a head");
  const int panels = panels_for(heads * head_dim) + 2 * panels_for(kv_heads * head_dim);
  check_matrix(attention.query_key_value, hidden, panels);
  if (!attention.bias.empty()) check_vector(attention.bias, panels * kWidth);
  if (attention.query_norm) check_vector(attention.query_norm->weight, head_dim);
  if (attention.key_norm) check_vector(attention.key_norm->weight, head_dim);
  check_matrix(attention.output, heads * head_dim, panels_for(hidden));
}

void check_block(const Mlp& mlp, int hidden) {
  check_size(mlp.intermediate_size);
  check_matrix(mlp.gate_up, hidden, 2 * panels_for(mlp.intermediate_size));
  check_matrix(mlp.down, mlp.intermediate_size, panels_for(hidden));
}

void check_block(const Experts& block, int hidden) {
  require(block.experts_per_token > 0 && size_t(block.experts_per_token) <= block.experts.size(),
          "a token must take from one to all of the experts");
  check_matrix(block.router, hidden, panels_for(block.experts.size()));
  const Mlp& first = block.experts.front();
  for (const Mlp& expert : block.experts) {
    check_block(expert, hidden);
    // Their rows share one array of operands.
    require(expert.intermediate_size == first.intermediate_size &&
                expert.gate_up.format == first.gate_up.format &&
                expert.down.format == first.down.format,
            "a layer's experts must all have one size and format");
  }
}

}  // namespace

Model checked(Model model) {
  const int hidden = model.hidden_size;
  check_size(hidden);
  check_size(model.vocab_size);
  require(model.embedding.bytes == model.embedding.value_bytes() * model.vocab_size * hidden,
          "the embedding does not have the shape that the model implies");
  require(!model.layers.empty(), "a model needs a layer");
  for (const Layer& layer : model.layers) {
    check_vector(layer.mixer_norm.weight, hidden);
    check_block(layer.mixer, hidden);
    check_vector(layer.feed_forward_norm.weight, hidden);
    std::visit([&](const auto& block) { check_block(block, hidden); }, layer.feed_forward);
  }
  check_vector(model.final_norm.weight, hidden);
  check_matrix(model.output, hidden, panels_for(model.vocab_size));
  return model;
}

}  // namespace paceline
