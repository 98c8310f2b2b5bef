#include "decoder.h"

#include <algorithm>
#include <atomic>

#include "embedding.h"

namespace paceline {
namespace {

constexpr int kReadoutsAtOnce = 64;  // bounds the memory for logits
constexpr int kRoutedAtOnce = 512;   // tokens; bounds the memory for their experts' rows
constexpr int kTasksPerThread = 8;   // so that there is work to steal from a slow thread
constexpr int kTaskBytes = 64 << 10;
constexpr int kMinTaskRows = 24;  // fewer rows do not pay for reading a panel again
constexpr int kOperandCacheBytes = 192 << 10;

// With an odd stride, the rows do not all compete for the same sets of the CPU's cache.
int odd_stride(int panels) { return (panels | 1) * kWidth; }

int checked_threads(int threads) {
  require(threads > 0 && threads <= 1024, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

Decoder::Decoder(Model model, Cache cache, const Kernels& kernels, int threads)
    : model_(checked(std::move(model))),
      kernels_(kernels),
      pool_(checked_threads(threads)),
      attention_(model_.layers, cache, kernels, pool_) {
  for (int thread = 0; thread < threads; ++thread)
    samplers_.emplace_back(kernels, model_.vocab_size);
  int widest = model_.output.inputs;
  for (const Layer& layer : model_.layers) widest = std::max(widest, layer.mixer.output.inputs);
  scratch_.reserve(threads, widest);
}

std::vector<Reading> Decoder::run(const Step& step) {
  const int tokens = step.tokens.size(), readouts = step.readouts.size();
  for (const int token : step.tokens) {
    require(token >= 0 && token < model_.vocab_size, "a token is outside the vocabulary");
  }
  for (const Readout& readout : step.readouts) {
    require(readout.index >= 0 && readout.index < tokens, "a readout is outside the step");
    Sampler::check(readout, model_.vocab_size);
  }
  timed_until_ = std::chrono::steady_clock::now();
  attention_.begin_step(step);
  if (tokens == 0) return {};

  embed(step.tokens);
  for (size_t index = 0; index < model_.layers.size(); ++index) {
    const Layer& layer = model_.layers[index];
    attention(index, tokens);
    std::visit([&](const auto& block) { feed_forward(layer, block, tokens); }, layer.feed_forward);
  }
  std::vector<Reading> readings(readouts);
  for (int first = 0; first < readouts; first += kReadoutsAtOnce) {
    logits_and_sample(&step.readouts[first], std::min(kReadoutsAtOnce, readouts - first),
                      &readings[first]);
  }
  return readings;
}

void Decoder::embed(const std::vector<int>& tokens) {
  hidden_.reserve(tokens.size(), round_up(model_.hidden_size, kWidth));
  for (size_t i = 0; i < tokens.size(); ++i) {
    read_embedding(model_.embedding, tokens[i], model_.hidden_size, hidden_[i]);
    for (int j = 0; j < model_.hidden_size; ++j) hidden_[i][j] *= model_.embedding_scale;
    std::fill(hidden_[i] + model_.hidden_size, hidden_[i + 1], 0.0f);
  }
}

void Decoder::attention(int index, int tokens) {
  const Layer& layer = model_.layers[index];
  const SelfAttention& block = layer.mixer;
  attention_.begin_layer(index);
  query_key_value_.reserve(tokens, block.query_key_value.panels * kWidth);
  prepare_operand(block.query_key_value, tokens, [&](int token, int thread) {
    return normalized(hidden_[token], layer.mixer_norm, thread);
  });
  multiply(block.query_key_value, tokens, Epilogue::kStore, query_key_value_);

  for_each_row(tokens, [&](int token, int thread) {
    attention_.rope_and_store_kv(token, query_key_value_[token], thread);
  });
  attention_.attend();
  add_elapsed(timings_.attention);

  const int attended = block.shape.heads * block.shape.head_dim;
  prepare_operand(block.output, tokens, [&](int token, int thread) {
    attention_.merge_heads(token, scratch_[thread], thread);
    std::fill(scratch_[thread] + attended, scratch_[thread + 1], 0.0f);
    return scratch_[thread];
  });
  multiply(block.output, tokens, Epilogue::kAdd, hidden_, layer.residual_scale);
}

void Decoder::feed_forward(const Layer& layer, const Mlp& mlp, int tokens) {
  inner_.reserve(tokens, mlp.down.inputs);
  prepare_operand(mlp.gate_up, tokens, [&](int token, int thread) {
    return normalized(hidden_[token], layer.feed_forward_norm, thread);
  });
  multiply(mlp.gate_up, tokens, Epilogue::kGate, inner_);
  prepare_down_operand(mlp, tokens);
  multiply(mlp.down, tokens, Epilogue::kAdd, hidden_, layer.residual_scale);
}

// Experts write their outputs apart, and each token then adds up its own, best first. If they added
// to the token themselves, the order of that sum would depend on the threads.
void Decoder::feed_forward(const Layer& layer, const Experts& block, int tokens) {
  const Mlp& any_expert = block.experts.front();
  for (int first = 0; first < tokens; first += kRoutedAtOnce) {
    const int count = std::min(kRoutedAtOnce, tokens - first);
    const int rows = count * block.experts_per_token;
    inner_.reserve(rows, odd_stride(any_expert.down.inputs / kWidth));
    expert_outputs_.reserve(rows, odd_stride(any_expert.down.panels));
    route(layer, block, first, count);
    multiply_experts(block, &Mlp::gate_up, Epilogue::kGate, inner_);
    prepare_down_operand(any_expert, rows);
    multiply_experts(block, &Mlp::down, Epilogue::kStore, expert_outputs_);
    for_each_row(count, [&](int token, int) {
      for (int rank = 0; rank < block.experts_per_token; ++rank) {
        const Routing::Choice& choice = routing_.choice(token, rank);
        kernels_.add_scaled(expert_outputs_[choice.row], model_.hidden_size,
                            choice.weight * layer.residual_scale, hidden_[first + token]);
      }
    });
    add_elapsed(timings_.rest);
  }
}

// Picks the tokens' experts, and leaves each token's operand in its row for each of them.
void Decoder::route(const Layer& layer, const Experts& block, int first_token, int tokens) {
  const auto input = [&](int token, int thread) {
    return normalized(hidden_[first_token + token], layer.feed_forward_norm, thread);
  };
  router_logits_.reserve(tokens, block.router.panels * kWidth);
  prepare_operand(block.router, tokens, input);
  multiply(block.router, tokens, Epilogue::kStore, router_logits_);
  routing_.begin(block, tokens);
  for_each_row(tokens, [&](int token, int) { routing_.choose(token, router_logits_[token]); });
  routing_.group_by_expert();

  const Matrix& gate_up = block.experts.front().gate_up;
  operands_.reserve(tokens * block.experts_per_token,
                    operand_bytes(gate_up.format, gate_up.inputs));
  for_each_row(tokens, [&](int token, int thread) {
    std::byte* operand = operands_[routing_.choice(token, 0).row];
    kernels_.prepare_operand(gate_up.format, input(token, thread), gate_up.inputs, operand);
    for (int rank = 1; rank < block.experts_per_token; ++rank) {
      std::copy_n(operand, operands_.stride(), operands_[routing_.choice(token, rank).row]);
    }
  });
  add_elapsed(timings_.rest);
}

// The output layer is the largest matrix, so only the tokens that are read out go through it.
void Decoder::logits_and_sample(const Readout* readouts, int count, Reading* readings) {
  logits_.reserve(count, odd_stride(model_.output.panels));
  prepare_operand(model_.output, count, [&](int i, int thread) {
    return normalized(hidden_[readouts[i].index], model_.final_norm, thread);
  });
  multiply(model_.output, count, Epilogue::kStore, logits_, model_.logits_scale);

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

void Decoder::prepare_down_operand(const Mlp& mlp, int rows) {
  prepare_operand(mlp.down, rows, [&](int row, int) {
    // A layer of another size may have written where this one has its padding.
    std::fill(inner_[row] + mlp.intermediate_size, inner_[row] + mlp.down.inputs, 0.0f);
    return inner_[row];
  });
}

const float* Decoder::normalized(const float* hidden, const Norm& norm, int thread) {
  kernels_.rms_norm(hidden, norm.weight.data(), model_.hidden_size, norm.eps, scratch_[thread]);
  std::fill(scratch_[thread] + norm.weight.size(), scratch_[thread + 1], 0.0f);
  return scratch_[thread];
}

void Decoder::multiply(const Matrix& matrix, int rows, Epilogue epilogue,
                       const Rows<float>& outputs, float scale) {
  groups_.assign({{&matrix, 0, rows}});
  multiply_groups(epilogue, outputs, scale);
}

void Decoder::multiply_experts(const Experts& block, Matrix Mlp::* matrix, Epilogue epilogue,
                               const Rows<float>& outputs) {
  groups_.clear();
  for (size_t expert = 0; expert < block.experts.size(); ++expert) {
    if (const int rows = routing_.rows(expert)) {
      groups_.push_back({&(block.experts[expert].*matrix), routing_.first_row(expert), rows});
    }
  }
  multiply_groups(epilogue, outputs, 1);
}

// All the groups are one job, so that no thread waits between one expert and the next.
//
// A task takes an even number of panels, so that a gate panel stays with its up panel. The rows are
// split as well if they would not stay in the CPU's cache from one panel to the next, or if there
// are too few panels to keep every thread busy.
void Decoder::multiply_groups(Epilogue epilogue, const Rows<float>& outputs, float scale) {
  const int wanted = divide_up(kTasksPerThread * pool_.threads(), groups_.size());
  int tasks = 0;
  for (RowGroup& group : groups_) {
    const Matrix& matrix = *group.matrix;
    const int fitting = kTaskBytes / panel_bytes(matrix.format, matrix.inputs);
    group.task_panels = round_up(std::max(1, std::min(fitting, matrix.panels / wanted)), 2);
    const int runs = divide_up(matrix.panels, group.task_panels);
    const int cuts = std::max<int>(divide_up(wanted, runs),
                                   group.rows * operands_.stride() / kOperandCacheBytes + 1);
    group.task_rows = round_up(divide_up(group.rows, cuts), kMinTaskRows);
    group.first_task = tasks;
    tasks += runs * divide_up(group.rows, group.task_rows);
  }

  pool_.run(tasks, [&](int task, int) {
    const auto has_begun = [&](const RowGroup& group) { return group.first_task <= task; };
    const RowGroup& group = *(std::partition_point(groups_.begin(), groups_.end(), has_begun) - 1);
    const Matrix& matrix = *group.matrix;
    const int runs = divide_up(matrix.panels, group.task_panels), own = task - group.first_task;
    const int skipped = own / runs * group.task_rows, row = group.first_row + skipped;
    const int panel = own % runs * group.task_panels;
    kernels_.multiply({matrix, panel, std::min(panel + group.task_panels, matrix.panels),
                       operands_[row], std::min(group.task_rows, group.rows - skipped), epilogue,
                       scale, outputs[row], outputs.stride()});
  });
  add_elapsed(timings_.matmul);
}

void Decoder::add_elapsed(double& seconds) {
  const auto now = std::chrono::steady_clock::now();
  seconds += std::chrono::duration<double>(now - timed_until_).count();
  timed_until_ = now;
}

}  // namespace paceline
