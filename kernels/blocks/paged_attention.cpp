#include "paged_attention.h"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// A tile's tokens read the keys once for all of them. It must divide kSegment.
constexpr int kTileTokens = 16;
constexpr int kTasksPerThread = 4;

float query_scale(const SelfAttention& block, int position) {
  if (!block.query_growth) return block.scale;
  const auto [rate, period] = *block.query_growth;
  return block.scale * (1 + rate * std::log(float(1 + position / period)));
}

}  // namespace

void PagedAttention::begin_step(const Step& step) {
  tokens_.clear();
  for (const Row& row : step.rows) {
    for (int position = row.start; position < row.start + row.count; ++position) {
      tokens_.push_back({&row, position});
    }
  }
  shape_ = {};
  for (Angles& each : angles_) each.computed = false;
}

void PagedAttention::keep(const std::vector<int>& tokens) {
  for (size_t i = 0; i < tokens.size(); ++i) tokens_[i] = tokens_[tokens[i]];
  tokens_.resize(tokens.size());
  shape_ = {};
  for (Angles& each : angles_) {
    if (each.computed) each.cos_sin.keep(tokens);
  }
}

void PagedAttention::fill_cache(const SelfAttention& block, int layer, const Input& input) {
  if (!block.shape.has_heads_and_window_of(shape_)) plan(block.shape);
  const Rows<float>& cos_sin = angles(block.rope);
  work_.project(block.query_key_value, input, projected_);
  work_.for_each_row(input.tokens, [&](int token, int thread) {
    rope_and_store_kv(block, layer, cos_sin[token], token, thread);
  });
}

void PagedAttention::run(const SelfAttention& block, int layer, const Input& input,
                         const Residual& residual) {
  fill_cache(block, layer, input);
  // Only once every token is cached, because a row may read blocks that another row writes.
  attend(layer);
  work_.add_elapsed(work_.timings.attention);

  attended_.reserve(work_.pool.threads(), block.output.matrix.inputs);
  work_.prepare_operand(block.output, input.tokens, shape_.heads * shape_.head_dim,
                        [&](int token, int thread) { return merge_heads(block, token, thread); });
  work_.multiply(block.output, input.tokens, {Epilogue::kAdd, residual.rows, residual.scale});
}

const Rows<float>& PagedAttention::angles(const Rope& rope) {
  auto found = std::find_if(angles_.begin(), angles_.end(), [&](const Angles& each) {
    return each.rope->frequencies == rope.frequencies && each.rope->scale == rope.scale;
  });
  if (found == angles_.end()) found = angles_.insert(found, {&rope, {}, false});
  if (found->computed || rope.frequencies.empty()) return found->cos_sin;
  const size_t pairs = rope.frequencies.size();
  found->cos_sin.reserve(tokens_.size(), 2 * pairs);
  work_.for_each_row(tokens_.size(), [&](int token, int) {
    float* cos_sin = found->cos_sin[token];
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = tokens_[token].position * rope.frequencies[i];
      cos_sin[i] = std::cos(angle) * rope.scale;
      cos_sin[pairs + i] = std::sin(angle) * rope.scale;
    }
  });
  found->computed = true;
  return found->cos_sin;
}

// Work is counted in pairs of a query and a key. A tile with more than its fair part is halved. If
// even one token has more, each of its segments becomes a task, so that one long request can keep
// many threads busy.
void PagedAttention::plan(const AttentionShape& shape) {
  shape_ = shape;
  width_ = round_up(shape.head_dim, kWidth);
  queries_per_token_ = shape.heads / shape.kv_heads;
  tasks_.clear();
  partials_per_head_ = 0;
  const auto visible = [&](int position) { return int64_t{std::min(position + 1, shape.window)}; };
  int64_t pairs = 0;
  for (const Token& token : tokens_) pairs += visible(token.position);
  const int threads = work_.pool.threads();
  const int64_t fair_pairs = pairs * shape.kv_heads / (kTasksPerThread * threads);
  for (size_t first = 0; first < tokens_.size();) {
    const int position = tokens_[first].position;
    const auto joins = [&](int count) {
      return first + count < tokens_.size() && (position + count) % kTileTokens != 0 &&
             tokens_[first + count].row == tokens_[first].row &&
             tokens_[first + count].position == position + count;
    };
    int count = 1;
    while (joins(count)) ++count;
    while (count > 1 && count * visible(position + count - 1) > fair_pairs) count /= 2;
    plan_tile(first, count, count == 1 && visible(position) > fair_pairs);
    first += count;
  }
  queries_.reserve(shape.heads * tokens_.size(), width_);
  partials_.reserve(size_t{1} * shape.kv_heads * partials_per_head_, partial_floats(width_));
  scratch_.reserve(threads, attention_scratch_floats(kTileTokens * queries_per_token_, width_));
}

void PagedAttention::plan_tile(int first_token, int tokens, bool by_segment) {
  const int position = tokens_[first_token].position;
  const int first = first_visible(position, shape_.window) / kSegment,
            end = position / kSegment + 1;
  const int splits = by_segment ? end - first : 1;
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    for (int split = 0; split < splits; ++split) {
      tasks_.push_back({first_token, tokens, kv_head, first + split,
                        by_segment ? first + split + 1 : end,
                        partials_per_head_ + split * queries_per_token_});
    }
  }
  for (int token = first_token; token < first_token + tokens; ++token) {
    tokens_[token].first_partial = partials_per_head_;
    tokens_[token].splits = splits;
    partials_per_head_ += splits * queries_per_token_;
  }
}

const float* PagedAttention::normalized(const float* head, const std::optional<Norm>& norm,
                                        float* scratch) const {
  if (!norm) return head;
  std::fill(std::copy_n(head, shape_.head_dim, scratch), scratch + width_, 0.0f);
  work_.kernels.rms_norm(scratch, norm->weight.data(), shape_.head_dim, norm->eps, scratch);
  return scratch;
}

// Applies the rotary embedding to a token's queries and keys, and caches its keys and values.
void PagedAttention::rope_and_store_kv(const SelfAttention& block, int layer, const float* cos_sin,
                                       int token, int thread) {
  const Kernels& kernels = work_.kernels;
  const int head_dim = shape_.head_dim, position = tokens_[token].position;
  const int pairs = block.rope.frequencies.size();
  float *key = scratch_[thread], *value = key + width_, *scratch = value + width_;

  const float* queries = projected_[token];
  const float scale = query_scale(block, position);
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    for (int q = 0; q < queries_per_token_; ++q, queries += block.query_stride()) {
      float* query = queries_[(kv_head * tokens_.size() + token) * queries_per_token_ + q];
      kernels.rope(normalized(queries, block.query_norm, scratch), cos_sin, pairs, head_dim, scale,
                   query);
      std::fill(query + head_dim, query + width_, 0.0f);  // a layer of another size wrote here
    }
  }
  if (block.shape.kv_layer) return;

  const float* keys = projected_[token] + round_up(shape_.heads * block.query_stride(), kWidth);
  const float* values =
      block.keys_as_values ? keys : keys + round_up(shape_.kv_heads * head_dim, kWidth);
  std::fill(key, scratch, 0.0f);
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    const int at = kv_head * head_dim;
    kernels.rope(normalized(keys + at, block.key_norm, scratch), cos_sin, pairs, head_dim, 1, key);
    std::copy_n(normalized(values + at, block.value_norm, scratch), head_dim, value);
    const BlockTable table = cache_.table(*tokens_[token].row, shape_, layer, kv_head);
    kernels.store_kv(cache_.head(shape_, layer, kv_head), block_at(table, position),
                     position % kWidth, key, value);
  }
}

void PagedAttention::attend(int layer) {
  const auto work_of = [&](const Task& task, int thread, const Attention* next) -> Attention {
    const Token& first = tokens_[task.first_token];
    return {cache_.head(shape_, layer, task.kv_head),
            cache_.table(*first.row, shape_, layer, task.kv_head),
            shape_.window,
            queries_[(task.kv_head * tokens_.size() + task.first_token) * queries_per_token_],
            first.position,
            task.tokens,
            queries_per_token_,
            task.first_segment,
            task.end_segment,
            partials_[size_t{1} * task.kv_head * partials_per_head_ + task.first_partial],
            scratch_[thread],
            next};
  };
  // A thread takes its tasks in order, unless another has taken the next one.
  work_.pool.run(tasks_.size(), [&](size_t index, int thread) {
    const Attention next = work_of(tasks_[std::min(index + 1, tasks_.size() - 1)], thread, nullptr);
    work_.kernels.attend(work_of(tasks_[index], thread, &next));
  });
}

// Merges a token's partial results, and gives its heads side by side.
float* PagedAttention::merge_heads(const SelfAttention& block, int token, int thread) {
  const Token& results = tokens_[token];
  const int head_dim = shape_.head_dim;
  float* merged = scratch_[thread];
  for (int head = 0; head < shape_.heads; ++head) {
    const size_t kv_head = head / queries_per_token_;
    float* partials =
        partials_[kv_head * partials_per_head_ + results.first_partial + head % queries_per_token_];
    work_.kernels.merge_partials(partials, results.splits, queries_per_token_ * partials_.stride(),
                                 width_, merged);
    if (!block.sinks.empty()) {  // it takes its share of the softmax, and has no value
      const float sum = partials[width_ + kPartialSum];
      const float sink = std::exp(block.sinks[head] - partials[width_ + kPartialMax]);
      const float share = sum / (sum + sink);
      for (int i = 0; i < head_dim; ++i) merged[i] *= share;
    }
    if (block.gated) {
      const float* gates = projected_[token] + head * block.query_stride() + head_dim;
      work_.kernels.apply_gate({Activation::kSigmoid}, gates, head_dim, merged);
    }
    std::copy_n(merged, head_dim, attended_[thread] + head * head_dim);
  }
  return attended_[thread];
}

}  // namespace paceline
