// Attention within one whole text, in which every token sees every other. It needs no cache.
//
// In the scores each lane is a query, so the softmax has no step across lanes and no key needs a
// mask. Stored is what is multiplied: float or Pair.
#pragma once

#include "attention.h"

namespace paceline {
namespace {

// Stores sixteen Pairs, each of a lane of `first` and of `second`, times `factor` and rounded.
PACELINE_INLINE void store_paired(Pair* to, Floats first, Floats second, Floats factor) {
  first = multiply_add(first, factor, broadcast(kRounder));
  second = multiply_add(second, factor, broadcast(kRounder));
  PACELINE_UNROLL
  for (int p = 0; p < kParts; ++p) {
    write(to + p * kLanes, (BitVector(first.part[p]) & 0xffff) | BitVector(second.part[p]) << 16);
  }
}

template <class Stored>
class TextAttentionTask {
 public:
  explicit TextAttentionTask(const TextAttention& work)
      : work_(work),
        tokens_(work.tokens),
        padded_tokens_(round_up(tokens_, kRunWords * kWord)),
        head_dim_(work.head_dim),
        width_(round_up(head_dim_, kWidth)),
        queries_(reinterpret_cast<Stored*>(work.scratch)),
        weights_(work.scratch + width_ * kWidth),
        keys_(reinterpret_cast<Stored*>(weights_ + size_t{kWidth} * padded_tokens_)),
        values_(keys_ + size_t{1} * tokens_ * width_) {}

  void run() {
    if constexpr (kIntegers) choose_scales();
    gather_keys_and_values();
    for (int first = work_.first_query; first < work_.end_query; first += kWidth) {
      const int count = lesser(kWidth, work_.end_query - first);
      gather_queries(first, count);
      add_values(first, count, softmax(score(first)) * broadcast(value_scale_));
    }
  }

 private:
  static constexpr int kWord = kPerWord<Stored>;
  static constexpr bool kIntegers = kWord == 2;
  static constexpr int kRunWords = 4;  // that are multiplied with no loop between them
  using Sums = decltype(load(static_cast<const Stored*>(nullptr)));
  // The scales keep every sum of integers below this, and so within 32 bits.
  static constexpr float kMostSum = 2.1e9f;
  static constexpr float kMostValue = 4095;

  static PACELINE_INLINE void put(float* to, Floats values, float) { store(to, values); }
  static PACELINE_INLINE void put(Pair* to, Floats values, float inverse_scale) {
    store_rounded(to, values, inverse_scale);
  }

  PACELINE_INLINE Floats part_of(const float* head, int token, int i) const {
    return load_up_to(head + token * work_.stride + i, head_dim_ - i);
  }

  // From the whole text, so that it does not matter how its queries are divided among tasks.
  void choose_scales() {
    Floats queries = broadcast(kLeastScale), keys = queries, values = queries;
    for (int token = 0; token < tokens_; ++token) {
      for (int i = 0; i < width_; i += kWidth) {
        queries = greater(queries, magnitude(part_of(work_.queries, token, i)));
        keys = greater(keys, magnitude(part_of(work_.keys, token, i)));
        values = greater(values, magnitude(part_of(work_.values, token, i)));
      }
    }
    const float most_key = __builtin_sqrtf(kMostSum / width_) - 1;  // and a query's
    query_scale_ = reduce_max(queries) / most_key;
    key_scale_ = reduce_max(keys) / most_key;
    value_scale_ = reduce_max(values) / kMostValue;
  }

  // Without the other heads between them, they stay in the nearest cache. A Pair holds two
  // neighbours in a key, or the same part of two tokens' values.
  void gather_keys_and_values() {
    const float to_key = 1 / key_scale_, to_value = 1 / value_scale_;
    Stored *const keys = keys_, *const values = values_;
    const size_t width = width_;
    for (int token = 0; token < tokens_; ++token) {
      for (int i = 0; i < width_; i += kWidth) {
        put(keys + (token * width + i) / kWord, part_of(work_.keys, token, i), to_key);
        if (token % kWord) continue;
        Stored* const to = values + token / kWord * width + i;
        const Floats value = part_of(work_.values, token, i);
        if constexpr (kIntegers) {
          const Floats next = token + 1 < tokens_ ? part_of(work_.values, token + 1, i) : Floats{};
          store_paired(to, value, next, broadcast(to_value));
        } else {
          store(to, value);
        }
      }
    }
    const size_t used = divide_up(tokens_, kWord), all = padded_tokens_ / kWord;
    __builtin_memset(values + used * width, 0, (all - used) * width * sizeof(Stored));
  }

  // Spare lanes repeat the last query.
  void gather_queries(int first, int count) {
    const float to_query = 1 / query_scale_;
    for (int i = 0; i < width_; i += kWidth) {
      Stored parts[kWidth][kWidth / kWord];
      for (int q = 0; q < kWidth; ++q) {
        put(parts[q], part_of(work_.queries, first + lesser(q, count - 1), i), to_query);
      }
      Stored* const lanes = queries_ + i / kWord * kWidth;
      for (int word = 0; word < kWidth / kWord; ++word) {
        for (int q = 0; q < kWidth; ++q) lanes[word * kWidth + q] = parts[q][word];
      }
    }
  }

  // It is most often this thread's next task, and its rows lie too far apart for the hardware.
  PACELINE_INLINE void prefetch_next_head(int token) const {
    const size_t next = token * work_.stride + head_dim_;
    for (size_t i = next; i < next + head_dim_; i += kWidth) {
      prefetch(address_of(work_.queries) + i * sizeof(float));
      prefetch(address_of(work_.keys) + i * sizeof(float));
      prefetch(address_of(work_.values) + i * sizeof(float));
    }
  }

  static PACELINE_INLINE Floats as_floats(Sums sums) {
    if constexpr (kIntegers) {
      return to_floats(sums);
    } else {
      return sums;
    }
  }

  // weights = keys x queries. Returns each query's highest.
  __attribute__((noinline)) Floats score(int first_query) const {
    const int words = width_ / kWord;
    const Stored* const queries = queries_;
    float highest[kWidth];
    store(highest, broadcast(-__FLT_MAX__));
    in_tiles<kTileRows>(0, tokens_, [&](auto rows, int first) PACELINE_LAMBDA {
      if (first / kTileRows < kWidth) prefetch_next_head(first_query + first / kTileRows);
      Tile<rows.value, 1, Sums> tile;
      const Stored* keys = keys_ + size_t{1} * first * words;
      for (int run = 0; run < words; run += kRunWords) {
        PACELINE_UNROLL
        for (int i = 0; i < kRunWords; ++i) {
          tile.add(keys + run + i, words,
                   [&](int) PACELINE_LAMBDA { return queries + (run + i) * kWidth; });
        }
      }
      float* const scores = weights_ + first * kWidth;
      Floats most = load(highest);
      tile.each([&](Sums sums, int r, int) PACELINE_LAMBDA {
        store(scores + r * kWidth, as_floats(sums));
        most = greater(most, as_floats(sums));
      });
      store(highest, most);
    });
    return load(highest);
  }

  // Leaves the weights not yet divided by their sum, and returns its inverse.
  __attribute__((noinline)) Floats softmax(Floats highest) const {
    const Floats scale = broadcast(work_.scale * query_scale_ * key_scale_);
    float *const begin = weights_, *const end = begin + tokens_ * kWidth;
    float* const padded_end = begin + padded_tokens_ * kWidth;
    for (float* at = end; at < padded_end; at += kWidth) store(at, Floats{});
    Floats sums{};
    for (float* at = begin; at < end; at += kWidth) {
      const Floats scores = (load(at) - highest) * scale;
      const Floats weights = kIntegers ? rough_exponential(scores) : exponential(scores);
      store(at, weights);
      sums = sums + weights;
    }
    if constexpr (!kIntegers) return broadcast(1.0f) / sums;
    // Rounding adds at most a half to each weight, and never more than the weight itself.
    const float most_weights = kMostSum / kMostValue;
    const float total = greater(most_weights - tokens_ / 2.0f, most_weights / 2);
    const Floats factor = broadcast(total) / greater(sums, broadcast(total / (INT16_MAX - 1)));
    auto* pairs = reinterpret_cast<Pair*>(begin);
    for (const float* at = begin; at < padded_end; at += 2 * kWidth, pairs += kWidth) {
      store_paired(pairs, load(at), load(at + kWidth), factor);
    }
    return broadcast(1.0f) / (sums * factor);
  }

  // outputs = weights x values. Here the lanes are parts of a value, as the outputs have them.
  __attribute__((noinline)) void add_values(int first_query, int count, Floats scale) const {
    const int width = width_, words = padded_tokens_ / kWord;
    float scales[kWidth];
    store(scales, scale);
    for (int i = 0; i < width; i += kWidth) {
      in_tiles<kTileRows>(0, count, [&](auto rows, int first) PACELINE_LAMBDA {
        Tile<rows.value, 1, Sums> tile;
        const Stored* weights = reinterpret_cast<const Stored*>(weights_) + first;
        const Stored* values = values_ + i;
        for (int run = 0; run < words; run += kRunWords) {
          PACELINE_UNROLL
          for (int word = 0; word < kRunWords; ++word, weights += kWidth, values += width) {
            tile.add(weights, 1, [&](int) PACELINE_LAMBDA { return values; });
          }
        }
        tile.each([&](Sums sums, int r, int) PACELINE_LAMBDA {
          store_up_to(work_.outputs + (first_query + first + r) * work_.output_stride + i,
                      head_dim_ - i, as_floats(sums) * broadcast(scales[first + r]));
        });
      });
    }
  }

  const TextAttention work_;  // a copy, which the stores cannot change
  const int tokens_, padded_tokens_, head_dim_, width_;
  float query_scale_ = 1, key_scale_ = 1, value_scale_ = 1;
  // In the thread's scratch memory.
  Stored* const queries_;  // [word][query]
  float* const weights_;   // [token][query]. Pairs of two tokens' weights then take their place
  Stored* const keys_;     // [token][value]
  Stored* const values_;
};

void attend_within_text(const TextAttention& work) {
  work.in_integers ? TextAttentionTask<Pair>(work).run() : TextAttentionTask<float>(work).run();
}

}  // namespace
}  // namespace paceline
