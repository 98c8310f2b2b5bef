#include "recurrence.h"

#include <cmath>

namespace paceline {
namespace {

constexpr float kL2Epsilon = 1e-6f;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A smaller decay would leave slow subnormal numbers in the state, and nothing that counts.
float decay_for(float exponent) { return exponent < -40 ? 0 : std::exp(exponent); }

}  // namespace

// Gives a run's items of state one after another, in the order of `CacheLayout::places`.
class RecurrentMixers::States {
 public:
  States(const Cache& cache, const Run& run, int layer, int first_item, float* unkept)
      : cache_(cache), run_(run), layer_(layer), item_(first_item), unkept_(unkept) {}

  // Where the next item is read, and where it is written.
  std::pair<const float*, float*> next(size_t floats) {
    const auto in = [&](const std::vector<int>* blocks) {
      return blocks ? cache_.state(*blocks, layer_, item_) : unkept_;
    };
    float *from = in(run_.from), *to = in(run_.to);
    if (run_.starts_sequence) std::fill_n(from, floats, 0.0f);
    ++item_;
    unkept_ += floats;
    return {from, to};
  }

 private:
  const Cache& cache_;
  const Run& run_;
  const int layer_;
  int item_;
  float* unkept_;
};

void RecurrentMixers::begin_step(const Step& step) {
  step_ = &step;
  runs_.clear();
}

// The state moves to a target's blocks with the first run toward it, and is updated there.
void RecurrentMixers::plan() {
  first_runs_.assign(1, 0);
  int token = 0;
  for (const Row& row : step_->rows) {
    int position = row.start;
    const std::vector<int>* from = &row.recurrence->source;
    const auto advance = [&](int end, const std::vector<int>* to) {
      for (; position < end; from = to) {
        const int count = std::min(kRecurrentTokens, end - position);
        runs_.push_back({token, count, position == 0, position == 0 ? to : from, to});
        token += count;
        position += count;
      }
    };
    for (const auto& [end, blocks] : row.recurrence->targets) advance(end, &blocks);
    advance(row.start + row.count, nullptr);
    first_runs_.push_back(runs_.size());
  }
}

// Calls task(index, run, thread) for each index and each run, with a row's runs in order. Rows
// differ in length, so every thread starts with the same share of each.
template <class Task>
void RecurrentMixers::run_tasks(int tasks_per_row, const Task& task) {
  if (runs_.empty()) plan();
  const int rows = step_->rows.size();
  work_.pool.run(tasks_per_row * rows, [&](int index, int thread) {
    const int row = index % rows;
    for (int run = first_runs_[row]; run < first_runs_[row + 1]; ++run) {
      task(index / rows, runs_[run], thread);
    }
  });
  work_.add_elapsed(work_.timings.attention);
}

void RecurrentMixers::run(const GatedDeltaRule& block, int layer, const Input& input,
                          const Residual& residual) {
  const DeltaShape& shape = block.shape;
  const int group = shape.value_heads / shape.key_heads, threads = work_.pool.threads();
  const int key_width = round_up(shape.key_dim, kWidth);
  // A vector of length 1 is its RMS norm divided by sqrt(key_dim). Queries are divided by it again.
  key_scales_.assign(key_width, 1 / std::sqrt(float(shape.key_dim)));
  query_scales_.assign(key_width, 1.0f / shape.key_dim);
  scratch_.reserve(threads, kRecurrentTokens * (2 * key_width + round_up(shape.value_dim, kWidth)));
  unkept_states_.reserve(
      threads, 2 * tail_floats(shape.key_dim, shape.taps) +
                   group * (tail_floats(shape.value_dim, shape.taps) + matrix_floats(shape)));
  mixed_.reserve(input.tokens, odd_stride(block.output.matrix.inputs / kWidth));

  work_.project(block.input, input, projected_);
  run_tasks(shape.key_heads, [&](int key_head, const Run& run, int thread) {
    States states(cache_, run, layer, key_head * (2 + 2 * group), unkept_states_[thread]);
    delta_rule(block, key_head, run, states, scratch_[thread]);
  });
  add_output(block.output, shape.value_heads * shape.value_dim, input.tokens, residual);
}

// One key head, and the value heads that share it.
void RecurrentMixers::delta_rule(const GatedDeltaRule& block, int key_head, const Run& run,
                                 States& states, float* scratch) {
  const Kernels& kernels = work_.kernels;
  const DeltaShape& shape = block.shape;
  const int key_dim = shape.key_dim, value_dim = shape.value_dim;
  const int key_width = round_up(key_dim, kWidth), value_width = round_up(value_dim, kWidth);
  // Where each part starts in a projected row.
  const int keys_at = shape.key_heads * key_dim, values_at = 2 * keys_at;
  const int channels = values_at + shape.value_heads * value_dim;
  const int gates_at = round_up(channels, kWidth);
  const int betas_at = gates_at + round_up(shape.value_heads * value_dim, kWidth);
  const int steps_at = betas_at + round_up(shape.value_heads, kWidth);

  const auto convolve = [&](int first_channel, int size, float* outputs) {
    const auto [from, to] = states.next(tail_floats(size, shape.taps));
    kernels.convolve({from, to, run.tokens, size, shape.taps,
                      projected_[run.first_token] + first_channel, projected_.stride(),
                      block.convolution.data() + first_channel, size_t(channels), true, outputs,
                      size_t(round_up(size, kWidth))});
  };
  float *queries = scratch, *keys = queries + kRecurrentTokens * key_width;
  float* values = keys + kRecurrentTokens * key_width;
  convolve(key_head * key_dim, key_dim, queries);
  convolve(keys_at + key_head * key_dim, key_dim, keys);
  for (int at = 0; at < run.tokens * key_width; at += key_width) {
    const float epsilon = kL2Epsilon / key_dim;
    kernels.rms_norm(queries + at, query_scales_.data(), key_dim, epsilon, queries + at);
    kernels.rms_norm(keys + at, key_scales_.data(), key_dim, epsilon, keys + at);
  }

  const int group = shape.value_heads / shape.key_heads;
  for (int i = 0; i < group; ++i) {
    const int head = block.tiled_values ? key_head + i * shape.key_heads : key_head * group + i;
    float decays[kRecurrentTokens], betas[kRecurrentTokens];
    for (int t = 0; t < run.tokens; ++t) {
      const float* projected = projected_[run.first_token + t];
      const float step = softplus(projected[steps_at + head] + block.step_bias[head]);
      decays[t] = decay_for(-block.decay_rates[head] * step);
      betas[t] = 1 / (1 + std::exp(-projected[betas_at + head]));
    }
    convolve(values_at + head * value_dim, value_dim, values);
    const auto [from, to] = states.next(matrix_floats(shape));
    kernels.delta_rule(
        {from, to, run.tokens, key_dim, value_dim, queries, keys, values, decays, betas});
    for (int t = 0; t < run.tokens; ++t) {
      float* result = values + t * value_width;
      const int token = run.first_token + t;
      kernels.rms_norm(result, block.norm.weight.data(), value_dim, block.norm.eps, result);
      kernels.apply_gate({Activation::kSilu}, projected_[token] + gates_at + head * value_dim,
                         value_dim, result);
      std::copy_n(result, value_dim, mixed_[token] + head * value_dim);
    }
  }
}

void RecurrentMixers::run(const ShortConvolution& block, int layer, const Input& input,
                          const Residual& residual) {
  const int channels = block.shape.channels, taps = block.shape.taps;
  const int output_gates_at = round_up(channels, kWidth), values_at = 2 * output_gates_at;
  unkept_states_.reserve(work_.pool.threads(), tail_floats(kChannelsPerItem, taps));
  mixed_.reserve(input.tokens, odd_stride(block.output.matrix.inputs / kWidth));

  work_.project(block.input, input, projected_);
  run_tasks(divide_up(channels, kChannelsPerItem), [&](int item, const Run& run, int thread) {
    const int first = item * kChannelsPerItem, size = std::min(kChannelsPerItem, channels - first);
    const auto multiply_by = [&](int gates_at, const Rows<float>& rows, int at) {
      for (int token = run.first_token; token < run.first_token + run.tokens; ++token) {
        work_.kernels.apply_gate({Activation::kIdentity}, projected_[token] + gates_at + first,
                                 size, rows[token] + at + first);
      }
    };
    const auto [from, to] =
        States(cache_, run, layer, item, unkept_states_[thread]).next(tail_floats(size, taps));
    multiply_by(0, projected_, values_at);
    work_.kernels.convolve({from, to, run.tokens, size, taps,
                            projected_[run.first_token] + values_at + first, projected_.stride(),
                            block.convolution.data() + first, size_t(channels), false,
                            mixed_[run.first_token] + first, mixed_.stride()});
    multiply_by(output_gates_at, mixed_, 0);
  });
  add_output(block.output, channels, input.tokens, residual);
}

void RecurrentMixers::add_output(const Linear& output, int size, int tokens,
                                 const Residual& residual) {
  work_.prepare_operand(output, tokens, size, [&](int token, int) { return mixed_[token]; });
  work_.multiply(output, tokens, {Epilogue::kAdd, residual.rows, residual.scale});
}

}  // namespace paceline
