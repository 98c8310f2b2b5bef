#include "paged_attention.h"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// A tile's tokens read the keys once for all of them. It must divide kSegment.
constexpr int kTileTokens = 16;
constexpr int kTasksPerThread = 4;
constexpr size_t kPageBytes = 4096;

size_t head_bytes(int head_dim, bool half) {
  return 2 * kWidth * round_up(head_dim, kWidth) * (half ? sizeof(Half) : sizeof(float));
}

size_t layer_bytes(const HeadShape& shape, bool half) {
  return shape.kv_heads * head_bytes(shape.head_dim, half);
}

}  // namespace

size_t cache_block_bytes(const std::vector<HeadShape>& layers, bool half) {
  size_t bytes = 0;
  for (const HeadShape& shape : layers) bytes += layer_bytes(shape, half);
  // With an odd number of pages, one head's blocks do not all compete for the same cache sets.
  return ((bytes + kPageBytes - 1) / kPageBytes | 1) * kPageBytes;
}

PagedAttention::PagedAttention(const std::vector<Layer>& layers, Cache cache,
                               const Kernels& kernels, Pool& pool)
    : layers_(layers), cache_(cache), kernels_(kernels), pool_(pool) {
  std::vector<HeadShape> shapes;
  size_t offset = 0;
  for (const Layer& layer : layers) {
    shapes.push_back(layer.mixer.shape);
    layer_offsets_.push_back(offset);
    offset += layer_bytes(layer.mixer.shape, cache.half);
  }
  block_bytes_ = cache_block_bytes(shapes, cache.half);
}

void PagedAttention::begin_step(const Step& step) {
  check(step);
  for (const auto& [source, target] : step.copies) {
    std::memmove(cache_.data + target * block_bytes_, cache_.data + source * block_bytes_,
                 block_bytes_);
  }
  step_ = &step;
  shape_ = {};
  rope_ = nullptr;
}

void PagedAttention::begin_layer(int layer) {
  layer_ = layer;
  const SelfAttention& attention = layers_[layer].mixer;
  if (!(attention.shape == shape_)) {
    shape_ = attention.shape;
    width_ = round_up(shape_.head_dim, kWidth);
    queries_per_token_ = shape_.heads / shape_.kv_heads;
    plan();
    queries_.reserve(shape_.heads * tokens_.size(), width_);
    partials_.reserve(size_t{1} * shape_.kv_heads * partials_per_head_, partial_floats(width_));
    scratch_.reserve(pool_.threads(),
                     kTileTokens * queries_per_token_ * (kSegment + partial_floats(width_)));
  }
  const Rope& rope = attention.rope;
  const bool computed =
      rope_ && rope_->frequencies == rope.frequencies && rope_->scale == rope.scale;
  if (!computed && !rope.frequencies.empty()) compute_angles(rope);
}

void PagedAttention::compute_angles(const Rope& rope) {
  const size_t pairs = rope.frequencies.size();
  cos_sin_.reserve(tokens_.size(), 2 * pairs);
  for (size_t token = 0; token < tokens_.size(); ++token) {
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = tokens_[token].position * rope.frequencies[i];
      cos_sin_[token][i] = std::cos(angle) * rope.scale;
      cos_sin_[token][pairs + i] = std::sin(angle) * rope.scale;
    }
  }
  rope_ = &rope;
}

void PagedAttention::check(const Step& step) const {
  const auto exists = [&](int block) {
    return block >= 0 && size_t(block) < cache_.bytes / block_bytes_;
  };
  size_t tokens = 0;
  for (const Row& row : step.rows) {
    require(row.start >= 0 && row.count > 0 && int64_t{row.start} + row.count < 1 << 30,
            "a row must compute at least one token, at a possible position");
    require(size_t(row.start + row.count) <= row.blocks.size() * kWidth,
            "a row has too few blocks for its tokens");
    require(std::all_of(row.blocks.begin(), row.blocks.end(), exists),
            "a row names a block outside the cache");
    tokens += row.count;
  }
  require(tokens == step.tokens.size(), "the rows do not add up to the step's tokens");
  for (const auto& [source, target] : step.copies) {
    require(exists(source) && exists(target), "a copy names a block outside the cache");
  }
}

// Work is counted in pairs of a query and a key. A tile with more than its fair part is halved. If
// even one token has more, each of its segments becomes a task, so that one long request can keep
// many threads busy.
void PagedAttention::plan() {
  tokens_.clear();
  tasks_.clear();
  partials_per_head_ = 0;
  int64_t pairs = 0;
  for (const Row& row : step_->rows) {
    for (int position = row.start; position < row.start + row.count; ++position) {
      tokens_.push_back({row.blocks.data(), position, 0, 0});
      pairs += position + 1;
    }
  }
  const int64_t fair_pairs = pairs * shape_.kv_heads / (kTasksPerThread * pool_.threads());
  int token = 0;
  for (const Row& row : step_->rows) {
    for (int position = row.start, end = position + row.count; position < end;) {
      int count = std::min(end - position, kTileTokens - position % kTileTokens);
      while (count > 1 && int64_t{count} * (position + count) > fair_pairs) count /= 2;
      plan_tile(token, count, count == 1 && position + 1 > fair_pairs);
      token += count;
      position += count;
    }
  }
}

void PagedAttention::plan_tile(int first_token, int tokens, bool by_segment) {
  const int segments = tokens_[first_token].position / kSegment + 1;
  const int splits = by_segment ? segments : 1;
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    for (int split = 0; split < splits; ++split) {
      tasks_.push_back({first_token, tokens, kv_head, split, by_segment ? split + 1 : segments,
                        partials_per_head_ + split * queries_per_token_});
    }
  }
  for (int token = first_token; token < first_token + tokens; ++token) {
    tokens_[token].first_partial = partials_per_head_;
    tokens_[token].splits = splits;
    partials_per_head_ += splits * queries_per_token_;
  }
}

CacheHead PagedAttention::head(int kv_head) const {
  const size_t offset = layer_offsets_[layer_] + kv_head * head_bytes(width_, cache_.half);
  return {cache_.data + offset, block_bytes_, cache_.half, shape_.head_dim, width_};
}

const float* PagedAttention::normalized(const float* head, const std::optional<Norm>& norm,
                                        float* scratch) const {
  if (!norm) return head;
  std::fill(std::copy_n(head, shape_.head_dim, scratch), scratch + width_, 0.0f);
  kernels_.rms_norm(scratch, norm->weight.data(), shape_.head_dim, norm->eps, scratch);
  return scratch;
}

void PagedAttention::rope_and_store_kv(int token, float* query_key_value, int thread) {
  const SelfAttention& attention = layers_[layer_].mixer;
  const int head_dim = shape_.head_dim, position = tokens_[token].position;
  const std::vector<float>& bias = attention.bias;
  for (size_t i = 0; i < bias.size(); ++i) query_key_value[i] += bias[i];
  const float* queries = query_key_value;
  const float* keys = queries + round_up(shape_.heads * head_dim, kWidth);
  const float* values = keys + round_up(shape_.kv_heads * head_dim, kWidth);

  float *key = scratch_[thread], *value = key + width_, *scratch = value + width_;
  std::fill(key, scratch, 0.0f);
  const int pairs = attention.rope.frequencies.size();
  const float* cos_sin = pairs ? cos_sin_[token] : nullptr;
  for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
    for (int q = 0; q < queries_per_token_; ++q, queries += head_dim) {
      kernels_.rope(normalized(queries, attention.query_norm, scratch), cos_sin, pairs, head_dim,
                    attention.scale,
                    queries_[(kv_head * tokens_.size() + token) * queries_per_token_ + q]);
    }
    kernels_.rope(normalized(keys + kv_head * head_dim, attention.key_norm, scratch), cos_sin,
                  pairs, head_dim, 1, key);
    std::copy_n(values + kv_head * head_dim, head_dim, value);
    kernels_.store_kv(head(kv_head), tokens_[token].blocks[position / kWidth], position % kWidth,
                      key, value);
  }
}

void PagedAttention::attend() {
  pool_.run(tasks_.size(), [&](int index, int thread) {
    const Task& task = tasks_[index];
    const Token& first = tokens_[task.first_token];
    kernels_.attend(
        {head(task.kv_head), first.blocks,
         queries_[(task.kv_head * tokens_.size() + task.first_token) * queries_per_token_],
         first.position, task.tokens, queries_per_token_, task.first_segment, task.end_segment,
         partials_[size_t{1} * task.kv_head * partials_per_head_ + task.first_partial],
         scratch_[thread]});
  });
}

void PagedAttention::merge_heads(int token, float* out, int thread) {
  const Token& results = tokens_[token];
  for (size_t kv_head = 0; kv_head < size_t(shape_.kv_heads); ++kv_head) {
    for (int q = 0; q < queries_per_token_; ++q) {
      kernels_.merge_partials(partials_[kv_head * partials_per_head_ + results.first_partial + q],
                              results.splits, queries_per_token_ * partials_.stride(), width_,
                              scratch_[thread]);
      out = std::copy_n(scratch_[thread], shape_.head_dim, out);
    }
  }
}

}  // namespace paceline
