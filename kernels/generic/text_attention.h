// Attention within one whole text, in which every token sees every other. It needs no cache.
//
// Each lane is a query. So the softmax has no step across lanes, no key needs a mask, and keys and
// values are read a number at a time, just as they lie.
#pragma once

#include "tile.h"

namespace paceline {
namespace {

class TextAttentionTask {
 public:
  explicit TextAttentionTask(const TextAttention& work)
      : work_(work),
        tokens_(work.tokens),
        head_dim_(work.head_dim),
        lanes_(work.scratch),
        weights_(lanes_ + head_dim_ * kWidth),
        keys_(weights_ + size_t{kWidth} * tokens_),
        values_(keys_ + size_t{1} * tokens_ * head_dim_) {}

  void run() {
    gather(work_.keys, keys_);
    gather(work_.values, values_);
    for (int first = work_.first_query; first < work_.end_query; first += kWidth) {
      const int count = lesser(kWidth, work_.end_query - first);
      for (int q = 0; q < kWidth; ++q) {  // spare lanes repeat the last query
        const float* query = work_.queries + (first + lesser(q, count - 1)) * work_.stride;
        for (int i = 0; i < head_dim_; ++i) lanes_[i * kWidth + q] = query[i];
      }
      add_values(softmax(score()));
      for (int q = 0; q < count; ++q) {
        float* out = work_.outputs + (first + q) * work_.output_stride;
        for (int i = 0; i < head_dim_; ++i) out[i] = lanes_[i * kWidth + q];
      }
    }
  }

 private:
  // Without the other heads between them, they stay in the nearest cache.
  void gather(const float* from, float* to) const {
    for (int token = 0; token < tokens_; ++token, from += work_.stride, to += head_dim_) {
      for (int i = 0; i < head_dim_; i += kWidth) {
        store_up_to(to + i, head_dim_ - i, load_up_to(from + i, head_dim_ - i));
      }
    }
  }

  // weights = keys x queries. Returns each query's highest.
  __attribute__((noinline)) Floats score() const {
    const int head_dim = head_dim_;
    const float* const queries = lanes_;
    float highest[kWidth];
    store(highest, broadcast(-__FLT_MAX__));
    in_tiles<kTileRows>(0, tokens_, [&](auto rows, int first) PACELINE_LAMBDA {
      Tile<rows.value, 1> tile;
      const float* keys = keys_ + size_t{1} * first * head_dim;
#pragma GCC unroll 4
      for (int i = 0; i < head_dim; ++i) {
        tile.add(keys + i, head_dim, [&](int) PACELINE_LAMBDA { return queries + i * kWidth; });
      }
      float* const scores = weights_ + first * kWidth;
      Floats most = load(highest);
      tile.each([&](Floats sums, int r, int) PACELINE_LAMBDA {
        store(scores + r * kWidth, sums);
        most = greater(most, sums);
      });
      store(highest, most);
    });
    return load(highest);
  }

  // Leaves the weights not yet divided by their sum, and returns its inverse.
  __attribute__((noinline)) Floats softmax(Floats highest) const {
    const Floats scale = broadcast(work_.scale);
    Floats sums{};
    for (float *at = weights_, *end = at + tokens_ * kWidth; at < end; at += kWidth) {
      const Floats weights = exponential((load(at) - highest) * scale);
      store(at, weights);
      sums = sums + weights;
    }
    return broadcast(1.0f) / sums;
  }

  // The results take the place of the queries.
  __attribute__((noinline)) void add_values(Floats scale) const {
    const int head_dim = head_dim_, tokens = tokens_;
    const float* const weights = weights_;
    in_tiles<kTileRows>(0, head_dim, [&](auto rows, int first) PACELINE_LAMBDA {
      Tile<rows.value, 1> tile;
      const float* values = values_ + first;
#pragma GCC unroll 4
      for (int key = 0; key < tokens; ++key, values += head_dim) {
        tile.add(values, 1, [&](int) PACELINE_LAMBDA { return weights + key * kWidth; });
      }
      tile.each([&](Floats sums, int r, int)
                    PACELINE_LAMBDA { store(lanes_ + (first + r) * kWidth, sums * scale); });
    });
  }

  const TextAttention& work_;
  const int tokens_, head_dim_;
  // In the thread's scratch memory.
  float* const lanes_;    // [value][query]
  float* const weights_;  // [token][query]
  float* const keys_;     // [token][value]
  float* const values_;
};

void attend_within_text(const TextAttention& work) { TextAttentionTask(work).run(); }

}  // namespace
}  // namespace paceline
