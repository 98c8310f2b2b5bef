#include "model.h"

namespace paceline {
namespace {

int panels_for(int outputs) { return divide_up(outputs, kWidth); }

void check_size(int size) {
  require(size > 0 && size <= 1 << 24, "a size of the model is out of range");
}

void check_head_sizes(std::initializer_list<int> sizes) {
  for (const int size : sizes) {
    require(size > 0 && size <= 1 << 12, "a size of the model's heads is out of range");
  }
}

void check_taps(int taps) {
  require(taps > 1 && taps <= kMaxTaps, "the length of a convolution is out of range");
}

void check_shape(const AttentionShape& shape) {
  check_head_sizes({shape.heads, shape.kv_heads, shape.head_dim});
  require(shape.heads % shape.kv_heads == 0, "kv_heads must divide heads");
  require(shape.window > 0 && shape.window <= kNoWindow, "a window is out of range");
}

void check_shape(const DeltaShape& shape) {
  check_head_sizes({shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim});
  require(shape.value_heads % shape.key_heads == 0, "key_heads must divide value_heads");
  check_taps(shape.taps);
}

void check_shape(const ConvolutionShape& shape) {
  check_size(shape.channels);
  check_taps(shape.taps);
}

void check_vector(const std::vector<float>& vector, int size) {
  require(vector.size() == size_t(round_up(size, kWidth)),
          "a vector does not have the size that the model implies");
}

void check_norm(const std::optional<Norm>& norm, int size) {
  if (norm) check_vector(norm->weight, size);
}

void check_linear(const Linear& linear, int inputs, int panels) {
  require(linear.matrix.inputs == round_up(inputs, kGroup) && linear.matrix.panels == panels,
          "a matrix does not have the shape that the model implies");
  if (!linear.bias.empty()) check_vector(linear.bias, panels * kWidth);
}

void check_embedding(const Embedding& table, int rows, int size) {
  require(table.has_shape(rows, size),
          "the embedding does not have the shape that the model implies");
}

void check_block(const SelfAttention& attention, int hidden) {
  const AttentionShape& shape = attention.shape;
  require(attention.rope.frequencies.size() * 2 <= size_t(shape.head_dim),
          "there are more rotary frequencies than pairs in a head");
  const int kv_parts = shape.kv_layer ? 0 : attention.keys_as_values ? 1 : 2;
  check_linear(attention.query_key_value, hidden,
               panels_for(shape.heads * attention.query_stride()) +
                   kv_parts * panels_for(shape.kv_heads * shape.head_dim));
  check_norm(attention.query_norm, shape.head_dim);
  check_norm(attention.key_norm, shape.head_dim);
  check_norm(attention.value_norm, shape.head_dim);
  if (!attention.sinks.empty()) check_vector(attention.sinks, shape.heads);
  if (attention.query_growth) check_size(attention.query_growth->period);
  check_linear(attention.output, shape.heads * shape.head_dim, panels_for(hidden));
}

void check_block(const GatedDeltaRule& block, int hidden) {
  const auto [key_heads, value_heads, key_dim, value_dim, taps] = block.shape;
  const int values = value_heads * value_dim, channels = 2 * key_heads * key_dim + values;
  check_linear(block.input, hidden,
               panels_for(channels) + panels_for(values) + 2 * panels_for(value_heads));
  check_vector(block.convolution, taps * channels);
  check_vector(block.step_bias, value_heads);
  check_vector(block.decay_rates, value_heads);
  check_norm(block.norm, value_dim);
  check_linear(block.output, values, panels_for(hidden));
}

void check_block(const ShortConvolution& block, int hidden) {
  const auto [channels, taps] = block.shape;
  check_linear(block.input, hidden, 3 * panels_for(channels));
  check_vector(block.convolution, taps * channels);
  check_linear(block.output, channels, panels_for(hidden));
}

void check_block(const Mlp& mlp, int hidden) {
  check_size(mlp.intermediate_size);
  check_linear(mlp.gate_up, hidden, 2 * panels_for(mlp.intermediate_size));
  check_linear(mlp.down, mlp.intermediate_size, panels_for(hidden));
}

void check_block(const Experts& block, int hidden) {
  const int count = block.experts.size();
  require(block.experts_per_token > 0 && block.experts_per_token <= count,
          "a token must take from one to all of the experts");
  check_linear(block.router, hidden, panels_for(count) + (block.shared ? 1 : 0));
  check_norm(block.router_norm, hidden);
  if (!block.expert_scales.empty()) check_vector(block.expert_scales, count);
  if (block.shared) check_block(*block.shared, hidden);
  const Mlp& first = block.experts.front();
  for (const Mlp& expert : block.experts) {
    check_block(expert, hidden);
    // Their rows share one array of operands.
    require(expert.intermediate_size == first.intermediate_size &&
                expert.gate_up.matrix.format == first.gate_up.matrix.format &&
                expert.gate_up.matrix.input_scales == first.gate_up.matrix.input_scales &&
                expert.down.matrix.format == first.down.matrix.format,
            "a layer's experts must all have one size and format");
  }
}

void check_block(const MlpAndExperts& block, int hidden) {
  check_block(block.mlp, hidden);
  check_block(block.experts, hidden);
  check_norm(block.mlp_output_norm, hidden);
  check_norm(block.experts_norm, hidden);
  check_norm(block.experts_output_norm, hidden);
}

void check_per_layer_inputs(const Model& model) {
  const auto& embedding = model.per_layer_embedding;
  const int hidden = model.hidden_size;
  if (embedding) {
    check_head_sizes({embedding->size, int(model.layers.size())});
    check_embedding(embedding->table, model.vocab_size, model.layers.size() * embedding->size);
    check_norm(embedding->norm, embedding->size);
  }
  for (const Layer& layer : model.layers) {
    if (const auto& block = layer.per_layer_input) {
      require(embedding.has_value(), "a layer takes an input from an embedding that is missing");
      check_linear(block->projection, hidden, panels_for(embedding->size));
      check_linear(block->gate, hidden, panels_for(embedding->size));
      check_linear(block->output, embedding->size, panels_for(hidden));
      check_norm(block->output_norm, hidden);
    }
  }
}

void check_layer_norm(const Norm& norm, int size) {
  check_vector(norm.weight, size);
  check_vector(norm.bias, size);
}

void check_pooling(const Pooling& pooling, int size) {
  for (const Dense& dense : pooling.dense) {
    check_size(dense.size);
    check_linear(dense.linear, size, panels_for(dense.size));
    size = dense.size;
  }
}

}  // namespace

std::vector<MixerShape> mixer_shapes(const Model& model) {
  std::vector<MixerShape> shapes;
  for (const Layer& layer : model.layers) {
    std::visit([&](const auto& mixer) { shapes.push_back(mixer.shape); }, layer.mixer);
  }
  return shapes;
}

void check_shapes(const std::vector<MixerShape>& layers) {
  require(!layers.empty(), "a model needs a layer");
  for (int index = 0; index < int(layers.size()); ++index) {
    std::visit([](const auto& shape) { check_shape(shape); }, layers[index]);
    const auto* shape = std::get_if<AttentionShape>(&layers[index]);
    if (!shape || !shape->kv_layer) continue;
    const int earlier = *shape->kv_layer;
    const auto* source =
        earlier >= 0 && earlier < index ? std::get_if<AttentionShape>(&layers[earlier]) : nullptr;
    require(source && source->has_heads_and_window_of(*shape),
            "a layer can reuse the keys and values only of an earlier one of its shape");
  }
}

Model checked(Model model) {
  const int hidden = model.hidden_size;
  check_size(hidden);
  check_size(model.vocab_size);
  check_embedding(model.embedding, model.vocab_size, hidden);
  check_shapes(mixer_shapes(model));
  const auto check = [&](const auto& block) { check_block(block, hidden); };
  for (const Layer& layer : model.layers) {
    check_norm(layer.mixer_norm, hidden);
    std::visit(check, layer.mixer);
    check_norm(layer.mixer_output_norm, hidden);
    check_norm(layer.feed_forward_norm, hidden);
    std::visit(check, layer.feed_forward);
    check_norm(layer.feed_forward_output_norm, hidden);
  }
  check_per_layer_inputs(model);
  check_norm(model.final_norm, hidden);
  if (model.pooling) {
    require(model.pooling->mode == Pooling::Mode::kLast, "a decoder pools only its last token");
    check_pooling(*model.pooling, hidden);
  } else {
    check_linear(model.output, hidden, panels_for(model.vocab_size));
  }
  return model;
}

EncoderModel checked(EncoderModel model) {
  const int hidden = model.hidden_size;
  for (const int size : {hidden, model.vocab_size, model.position_count, model.type_count}) {
    check_size(size);
  }
  check_embedding(model.embedding, model.vocab_size, hidden);
  check_embedding(model.positions, model.position_count, hidden);
  check_embedding(model.types, model.type_count, hidden);
  const int padding_token = model.padding_token.value_or(0);
  require(padding_token >= 0 && padding_token < model.position_count,
          "the padding token has no position");
  for (const auto& [attention_norm, attention, mlp_norm, mlp] : model.layers) {
    check_layer_norm(attention_norm, hidden);
    check_head_sizes({attention.heads, attention.head_dim});
    const int size = attention.heads * attention.head_dim;
    check_linear(attention.query_key_value, hidden, 3 * panels_for(size));
    check_linear(attention.output, size, panels_for(hidden));
    check_layer_norm(mlp_norm, hidden);
    check_size(mlp.intermediate_size);
    check_linear(mlp.up, hidden, panels_for(mlp.intermediate_size));
    check_linear(mlp.down, mlp.intermediate_size, panels_for(hidden));
  }
  check_layer_norm(model.final_norm, hidden);
  check_pooling(model.pooling, hidden);
  return model;
}

}  // namespace paceline
