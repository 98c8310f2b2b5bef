#include "decoder.h"

#include <algorithm>
#include <atomic>

#include "embedding.h"

namespace paceline {
namespace {

constexpr int kReadoutsAtOnce = 64;  // bounds the memory for logits
constexpr int kTasksPerThread = 8;   // so that there is work to steal from a slow thread
constexpr int kTaskBytes = 64 << 10;
constexpr int kMinTaskRows = 24;  // fewer rows do not pay for reading a panel again
constexpr int kOperandCacheBytes = 192 << 10;

int panels_for(int outputs) { return divide_up(outputs, kWidth); }

Shape checked(Shape shape) {
  for (const int size : {shape.hidden_size, shape.intermediate_size, shape.vocab_size}) {
    require(size > 0 && size <= 1 << 24, "a size of the model is out of range");
  }
  for (const int size : {shape.heads, shape.kv_heads, shape.head_dim}) {
    require(size > 0 && size <= 1 << 12, "a size of the model's heads is out of range");
  }
  require(shape.heads % shape.kv_heads == 0, "kv_heads must divide heads");
  require(shape.rope_frequencies.size() * 2 == size_t(shape.head_dim),
          "there must be a rotary frequency for each pair in a head");
  return shape;
}

Weights checked(Weights weights, const Shape& shape) {
  const auto check_matrix = [](const Matrix& matrix, int inputs, int panels) {
    require(matrix.inputs == round_up(inputs, kGroup) && matrix.panels == panels,
            "a matrix does not have the shape that the model implies");
  };
  const auto check_vector = [](const std::vector<float>& vector, int size, bool optional = false) {
    require(vector.size() == size_t(round_up(size, kWidth)) || (optional && vector.empty()),
            "a vector does not have the size that the model implies");
  };
  const int hidden = shape.hidden_size, queries = shape.heads * shape.head_dim;
  const int projected = panels_for(queries) + 2 * panels_for(shape.kv_heads * shape.head_dim);
  require(weights.embedding.bytes == weights.embedding.value_bytes() * shape.vocab_size * hidden,
          "the embedding does not have the shape that the model implies");
  require(!weights.layers.empty(), "a model needs a layer");
  for (const Layer& layer : weights.layers) {
    check_vector(layer.attention_norm, hidden);
    check_matrix(layer.query_key_value, hidden, projected);
    check_vector(layer.query_key_value_bias, projected * kWidth, true);
    check_vector(layer.query_norm, shape.head_dim, true);
    check_vector(layer.key_norm, shape.head_dim, true);
    check_matrix(layer.attention_output, queries, panels_for(hidden));
    check_vector(layer.mlp_norm, hidden);
    check_matrix(layer.gate_up, hidden, 2 * panels_for(shape.intermediate_size));
    check_matrix(layer.down, shape.intermediate_size, panels_for(hidden));
  }
  check_vector(weights.final_norm, hidden);
  check_matrix(weights.output, hidden, panels_for(shape.vocab_size));
  return weights;
}

int checked_threads(int threads) {
  require(threads > 0 && threads <= 1024, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

Decoder::Decoder(Shape shape, Weights weights, Cache cache, const Kernels& kernels, int threads)
    : shape_(checked(std::move(shape))),
      weights_(checked(std::move(weights), shape_)),
      kernels_(kernels),
      pool_(checked_threads(threads)),
      attention_(shape_, weights_.layers.size(), cache, kernels, pool_) {
  for (int thread = 0; thread < threads; ++thread)
    samplers_.emplace_back(kernels, shape_.vocab_size);
  scratch_.reserve(threads,
                   round_up(std::max(shape_.hidden_size, shape_.heads * shape_.head_dim), kGroup));
}

std::vector<Reading> Decoder::run(const Step& step) {
  const int tokens = step.tokens.size(), readouts = step.readouts.size();
  for (const int token : step.tokens) {
    require(token >= 0 && token < shape_.vocab_size, "a token is outside the vocabulary");
  }
  for (const Readout& readout : step.readouts) {
    require(readout.index >= 0 && readout.index < tokens, "a readout is outside the step");
    Sampler::check(readout, shape_.vocab_size);
  }
  timed_until_ = std::chrono::steady_clock::now();
  attention_.begin(step);
  if (tokens == 0) return {};

  embed(step.tokens);
  for (size_t layer = 0; layer < weights_.layers.size(); ++layer) {
    attention(layer, tokens);
    mlp(weights_.layers[layer], tokens);
  }
  std::vector<Reading> readings(readouts);
  for (int first = 0; first < readouts; first += kReadoutsAtOnce) {
    logits_and_sample(&step.readouts[first], std::min(kReadoutsAtOnce, readouts - first),
                      &readings[first]);
  }
  return readings;
}

void Decoder::embed(const std::vector<int>& tokens) {
  hidden_.reserve(tokens.size(), round_up(shape_.hidden_size, kWidth));
  for (size_t i = 0; i < tokens.size(); ++i) {
    read_embedding(weights_.embedding, tokens[i], shape_.hidden_size, hidden_[i]);
    std::fill(hidden_[i] + shape_.hidden_size, hidden_[i + 1], 0.0f);
  }
}

void Decoder::attention(int index, int tokens) {
  const Layer& layer = weights_.layers[index];
  query_key_value_.reserve(tokens, layer.query_key_value.panels * kWidth);
  prepare_operand(layer.query_key_value, tokens, [&](int token, int thread) {
    return normalized(hidden_[token], layer.attention_norm, thread);
  });
  multiply(layer.query_key_value, tokens, Epilogue::kStore, query_key_value_);

  for_each_row(tokens, [&](int token, int thread) {
    attention_.rope_and_store_kv(index, layer, token, query_key_value_[token], thread);
  });
  attention_.attend(index);
  add_elapsed(timings_.attention);

  prepare_operand(layer.attention_output, tokens, [&](int token, int thread) {
    attention_.merge_heads(token, scratch_[thread], thread);
    std::fill(scratch_[thread] + shape_.heads * shape_.head_dim, scratch_[thread + 1], 0.0f);
    return scratch_[thread];
  });
  multiply(layer.attention_output, tokens, Epilogue::kAdd, hidden_);
}

void Decoder::mlp(const Layer& layer, int tokens) {
  inner_.reserve(tokens, layer.down.inputs);  // the padding is never written, and so stays 0
  prepare_operand(layer.gate_up, tokens, [&](int token, int thread) {
    return normalized(hidden_[token], layer.mlp_norm, thread);
  });
  multiply(layer.gate_up, tokens, Epilogue::kGate, inner_);
  prepare_operand(layer.down, tokens, [&](int token, int) { return inner_[token]; });
  multiply(layer.down, tokens, Epilogue::kAdd, hidden_);
}

// The output layer is the largest matrix, so only the tokens that are read out go through it.
void Decoder::logits_and_sample(const Readout* readouts, int count, Reading* readings) {
  // With an odd stride, the rows do not all compete for the same sets of the CPU's cache.
  logits_.reserve(count, (weights_.output.panels | 1) * kWidth);
  prepare_operand(weights_.output, count, [&](int i, int thread) {
    return normalized(hidden_[readouts[i].index], weights_.final_norm, thread);
  });
  multiply(weights_.output, count, Epilogue::kStore, logits_);

  std::atomic<const char*> error{nullptr};
  pool_.run(count, [&](int i, int thread) {
    try {
      if (auto reading = samplers_[thread].read(logits_[i], readouts[i])) {
        readings[i] = std::move(*reading);
      } else {
        error = "the model's logits are not finite numbers, or a mask allows no token";
      }
    } catch (const std::bad_alloc&) {
      error = "there is no memory left to sample with";
    }
  });
  add_elapsed(timings_.sampling);
  if (error) throw std::runtime_error(error);
}

template <class Body>
void Decoder::for_each_row(int rows, const Body& body) {
  const int per_task = std::clamp(rows / pool_.threads(), 2, kWidth);
  pool_.run(divide_up(rows, per_task), [&](int task, int thread) {
    for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
      body(row, thread);
    }
  });
}

// Makes the input of a product with `matrix`. source(row, thread) gives a row, padded with zeros.
template <class Source>
void Decoder::prepare_operand(const Matrix& matrix, int rows, const Source& source) {
  operands_.reserve(rows, operand_bytes(matrix.format, matrix.inputs));
  for_each_row(rows, [&](int row, int thread) {
    kernels_.prepare_operand(matrix.format, source(row, thread), matrix.inputs, operands_[row]);
  });
  add_elapsed(timings_.rest);
}

const float* Decoder::normalized(const float* hidden, const std::vector<float>& norm, int thread) {
  kernels_.rms_norm(hidden, norm.data(), shape_.hidden_size, shape_.norm_eps, scratch_[thread]);
  std::fill(scratch_[thread] + norm.size(), scratch_[thread + 1], 0.0f);
  return scratch_[thread];
}

// A task takes an even number of panels, so that a gate panel stays with its up panel. The rows are
// split as well if they would not stay in the CPU's cache from one panel to the next, or if there
// are too few panels to keep every thread busy.
void Decoder::multiply(const Matrix& matrix, int rows, Epilogue epilogue,
                       const Rows<float>& outputs) {
  const int wanted = kTasksPerThread * pool_.threads();
  const int fitting = kTaskBytes / panel_bytes(matrix.format, matrix.inputs);
  const int panels = round_up(std::max(1, std::min(fitting, matrix.panels / wanted)), 2);
  const int runs = divide_up(matrix.panels, panels);
  const int cuts =
      std::max<int>(divide_up(wanted, runs), rows * operands_.stride() / kOperandCacheBytes + 1);
  const int task_rows = round_up(divide_up(rows, cuts), kMinTaskRows);

  pool_.run(runs * divide_up(rows, task_rows), [&](int task, int) {
    const int row = task / runs * task_rows, panel = task % runs * panels;
    kernels_.multiply({matrix, panel, std::min(panel + panels, matrix.panels), operands_[row],
                       std::min(task_rows, rows - row), epilogue, outputs[row], outputs.stride()});
  });
  add_elapsed(timings_.matmul);
}

void Decoder::add_elapsed(double& seconds) {
  const auto now = std::chrono::steady_clock::now();
  seconds += std::chrono::duration<double>(now - timed_until_).count();
  timed_until_ = now;
}

}  // namespace paceline
