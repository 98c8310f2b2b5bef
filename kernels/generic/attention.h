// Attention over a paged cache. A prompt's chunk and a single new token take the same path, and
// both read their own keys back from the cache, so where a prompt was cut cannot matter.
//
// Stored is what the cache holds, float or Pair. Queries and weights are made the same type.
#pragma once

#include "tile.h"

namespace paceline {
namespace {

constexpr int kSegmentBlocks = kSegment / kWidth;

template <class Stored>
constexpr int kPerWord = 1;
template <>
constexpr int kPerWord<Pair> = 2;

// One head's part of one block, as kernels.h describes it.
template <class Stored>
struct HeadBlock {
  Stored* keys;
  Stored* values;
};

template <class Stored>
PACELINE_INLINE HeadBlock<Stored> head_block(const CacheHead& cache, int block) {
  auto* keys = reinterpret_cast<Stored*>(cache.base + block * cache.block_bytes);
  return {keys, keys + cache.width * (kWidth / kPerWord<Stored>)};
}

void store_kv(const CacheHead& cache, int block, int slot, const float* key, const float* value) {
  const int width = cache.width;
  if (!cache.half) {
    const auto to = head_block<float>(cache, block);
    for (int i = 0; i < width; ++i) to.keys[i * kWidth + slot] = key[i];
    __builtin_memcpy(to.values + slot * width, value, width * sizeof(float));
    return;
  }
  const auto to = head_block<Pair>(cache, block);
  const RoundedScale scale(key_scale(key, width)), value_peak(peak(value, width));
  Pair *keys = to.keys + slot, *values = to.values + slot / 2 * width;
  for (int i = 0; i < width; i += kWidth) {
    Pair rounded[kWidth / 2];
    store_rounded(rounded, load(key + i), 1 / scale.value);
    if (i == 0) embed_scales(rounded, scale, value_peak);
    PACELINE_UNROLL
    for (int j = 0; j < kWidth / 2; ++j) keys[(i / 2 + j) * kWidth] = rounded[j];
    // Another thread may be storing the other half of these pairs.
    store_rounded(rounded, load(value + i), kMaxValue / value_peak.value);
    const auto half = slot % 2 ? &Pair::second : &Pair::first;
    PACELINE_UNROLL
    for (int j = 0; j < kWidth / 2; ++j) {
      values[i + 2 * j].*half = rounded[j].first;
      values[i + 2 * j + 1].*half = rounded[j].second;
    }
  }
}

// Online softmax: the side with the smaller maximum is rescaled to the other's before they add up.
// Each lane is a query.
struct Merge {
  Floats our_scale, their_scale;

  PACELINE_INLINE Floats operator()(Floats ours, Floats theirs) const {
    return multiply_add(ours, our_scale, theirs * their_scale);
  }
};

PACELINE_INLINE Merge merge_of(Floats our_max, Floats their_max) {
  const Floats rescale = exponential(Floats{} - magnitude(our_max - their_max)),
               one = broadcast(1.0f);
  return {if_less(our_max, their_max, rescale, one), if_less(our_max, their_max, one, rescale)};
}

// A tile of few rows waits for memory, and is measurably faster if it asks for each line twice.
template <int kRows>
PACELINE_INLINE void prefetch_line(const void* line) {
  prefetch(address_of(line));
  if constexpr (kRows < kTileRows) prefetch(address_of(line) + kCacheLine / 2);
}

// The blocks that a task reads of one segment.
template <class Stored>
struct Segment {
  int begin = 0, positions = 0, count = 0;
  HeadBlock<Stored> blocks[kSegmentBlocks];

  Segment() = default;

  Segment(const Attention& work, int segment) {
    // Blocks before the first token's window may belong to another sequence by now.
    begin =
        greater(segment * kSegment, first_visible(work.position, work.window) / kWidth * kWidth);
    positions = lesser((segment + 1) * kSegment, work.position + work.tokens) - begin;
    count = divide_up(positions, kWidth);
    for (int b = 0; b < count; ++b) {
      blocks[b] = head_block<Stored>(work.cache, block_at(work.table, begin + b * kWidth));
    }
  }
};

// Runs one task: all of its queries against one segment at a time.
template <class Stored>
class AttentionTask {
 public:
  explicit AttentionTask(const Attention& work)
      : work_(work), width_(work.cache.width), queries_(work.tokens * work.queries_per_token) {
    const size_t rows = round_up(queries_, kWidth);
    float* unused = work.scratch;
    for (float** numbers : {&maxima_, &sums_, &segment_maxima_, &segment_sums_, &our_scales_,
                            &their_scales_, &query_scales_, &weight_scales_}) {
      *numbers = unused;
      for (size_t q = 0; q < rows; q += kWidth, unused += kWidth) store(unused, Floats{});
    }
    scores_ = unused;
    if constexpr (kIntegers) {
      weights_ = reinterpret_cast<Pair*>(scores_ + rows * kSegment);
      query_words_ = round_queries(weights_ + rows * kSegment / 2);
    } else {
      weights_ = scores_;
      query_words_ = work.queries;
    }
  }

  void run() {
    const int stride = partial_floats(width_);
    __builtin_memset(work_.partials, 0, queries_ * stride * sizeof(float));
    for (int q = 0; q < queries_; ++q) maxima_[q] = -__FLT_MAX__;
    next_ = {work_, work_.first_segment};
    next_task_ = {*work_.next, work_.next->first_segment};
    for (int segment = work_.first_segment; segment < work_.end_segment; ++segment) {
      begin_segment(segment);
      in_tiles<kTileRows>(0, queries_, [&](auto rows, int first) { score<rows.value>(first); });
      mask();
      // With a constant count of blocks, the loops over them are unrolled.
      now_.count == kSegmentBlocks ? softmax(Size<kSegmentBlocks>{}) : softmax(Count{now_.count});
      merge_statistics();
      in_tiles<kTileRows>(0, queries_,
                          [&](auto rows, int first) { add_values<rows.value>(first); });
    }
    for (int q = 0; q < queries_; ++q) {
      work_.partials[q * stride + width_ + kPartialMax] = maxima_[q];
      work_.partials[q * stride + width_ + kPartialSum] = sums_[q];
    }
  }

 private:
  static constexpr int kWord = kPerWord<Stored>;
  static constexpr bool kIntegers = kWord == 2;
  static constexpr int kRunWords = kWidth / kWord;  // 16 values of a key, or a block's 16 positions
  using Sums = decltype(load(static_cast<const Stored*>(nullptr)));

  struct Count {
    int value;
  };

  const Pair* round_queries(Pair* rounded) {
    for (int q = 0; q < queries_; ++q) {
      const float* query = work_.queries + q * width_;
      query_scales_[q] = key_scale(query, width_);
      for (int i = 0; i < width_; i += kWidth) {
        store_rounded(rounded + (q * width_ + i) / 2, load(query + i), 1 / query_scales_[q]);
      }
    }
    return rounded;
  }

  void begin_segment(int segment) {
    now_ = next_;
    next_ = segment + 1 < work_.end_segment ? Segment<Stored>(work_, segment + 1) : next_task_;
    if constexpr (kIntegers) {
      for (int b = 0; b < now_.count; ++b) {
        extract_scales(now_.blocks[b].keys, key_scales_ + b * kWidth, value_peaks_ + b * kWidth);
      }
    }
  }

  // scores = queries x keys. Meanwhile the first tile prefetches the values.
  template <int kRows>
  __attribute__((noinline)) void score(int first_query) {
    const int words = width_ / kWord;
    const size_t ahead = first_query == 0 ? words * kWidth : 0;
    const Stored* queries = query_words_ + first_query * words;
    const float* query_scales = query_scales_ + first_query;
    float* const scores = scores_ + first_query * kSegment;
    in_tiles<tile_columns(kRows)>(0, now_.count, [&](auto columns, int first) PACELINE_LAMBDA {
      Tile<kRows, columns.value, Sums> tile;
      for (int run = 0; run < words; run += kRunWords) {
#pragma GCC unroll 8
        for (int i = 0; i < kRunWords; ++i) {
          tile.add(queries + run + i, words, [&](int c) PACELINE_LAMBDA {
            const Stored* keys = now_.blocks[first + c].keys + run * kWidth + i * kWidth;
            prefetch_line<kRows>(keys + ahead);
            return keys;
          });
        }
      }
      tile.each([&](Sums sums, int r, int c) PACELINE_LAMBDA {
        const int at = (first + c) * kWidth;
        if constexpr (kIntegers) {
          store(scores + r * kSegment + at,
                to_floats(sums) * load(key_scales_ + at) * broadcast(query_scales[r]));
        } else {
          store(scores + r * kSegment + at, sums);
        }
      });
    });
  }

  // Gives the positions that a token cannot see a weight of exactly 0, so that all the tokens can
  // run over the same positions with no change of a sum.
  void mask() {
    const Floats lanes = by_lane([](int i) { return i; }), masked = broadcast(-kInfinity);
    const int begin = now_.begin, padded = now_.count * kWidth;
    const int last = work_.position + work_.tokens - 1;
    if (first_visible(last, work_.window) <= begin && begin + padded <= work_.position) return;
    for (int q = 0; q < queries_; ++q) {
      const int position = work_.position + q / work_.queries_per_token;
      const int first = first_visible(position, work_.window) - begin, end = position + 1 - begin;
      float* scores = scores_ + q * kSegment;
      for (int i = 0; i < lesser(first, padded); i += kWidth) {
        store(scores + i, if_less(lanes, broadcast(first - i), masked, load(scores + i)));
      }
      for (int i = end / kWidth * kWidth; i < padded; i += kWidth) {
        store(scores + i, if_less(lanes, broadcast(end - i), load(scores + i), masked));
      }
    }
  }

  // Each query's weights, not yet divided by their sum. A query that sees no position gets the
  // lowest maximum, and so counts for nothing in a merge.
  //
  // Each pass needs the result of the one before, which ends in a slow step across lanes. So a pass
  // goes over all the queries, and the CPU works on the next query meanwhile.
  template <class Blocks>
  __attribute__((noinline)) void softmax(Blocks blocks) {
    const int queries = queries_;
    float* const all_scores = scores_;
    for (int q = 0; q < queries; ++q) {
      const float* scores = all_scores + q * kSegment;
      Floats highest = broadcast(-__FLT_MAX__);
      for (int b = 0; b < blocks.value; ++b) highest = greater(highest, load(scores + b * kWidth));
      segment_maxima_[q] = reduce_max(highest);
    }
    for (int q = 0; q < queries; ++q) {
      float* scores = all_scores + q * kSegment;
      const Floats maximum = broadcast(segment_maxima_[q]);
      Floats sums{}, squares = broadcast(0x1p-100f);  // never zero, and never subnormal
      for (int b = 0; b < blocks.value; ++b) {
        const Floats below = load(scores + b * kWidth) - maximum;
        Floats weights = kIntegers ? rough_exponential(below) : exponential(below);
        sums = sums + weights;
        if constexpr (kIntegers) {
          // A sum of integers has a single scale, so each value's own goes into its weight.
          weights = weights * load(value_peaks_ + b * kWidth);
          squares = multiply_add(weights, weights, squares);
        }
        store(scores + b * kWidth, weights);
      }
      segment_sums_[q] = reduce_sum(sums);
      if constexpr (kIntegers) weight_scales_[q] = __builtin_sqrtf(reduce_sum(squares));
    }
    if constexpr (kIntegers) {
      Pair* const weights = weights_;
      for (int q = 0; q < queries; ++q) {
        const float inverse = kMaxWeightsNorm / weight_scales_[q];
        weight_scales_[q] *= 1.0f / kMaxWeightsNorm / kMaxValue;
        for (int b = 0; b < blocks.value; ++b) {
          const int at = q * kSegment + b * kWidth;
          store_rounded(weights + at / 2, load(all_scores + at), inverse);
        }
      }
    }
  }

  void merge_statistics() {
    for (int q = 0; q < queries_; q += kWidth) {
      const Merge merge = merge_of(load(maxima_ + q), load(segment_maxima_ + q));
      store(maxima_ + q, greater(load(maxima_ + q), load(segment_maxima_ + q)));
      store(sums_ + q, merge(load(sums_ + q), load(segment_sums_ + q)));
      store(our_scales_ + q, merge.our_scale);
      store(their_scales_ + q, merge.their_scale);
    }
  }

  // Merges weights x values into the partials. Meanwhile the first tile prefetches the next keys.
  template <int kRows>
  __attribute__((noinline)) void add_values(int first_query) {
    const int width = width_, stride = partial_floats(width);
    const Stored* weights = weights_ + first_query * (kSegment / kWord);
    const float *ours = our_scales_ + first_query, *theirs = their_scales_ + first_query;
    const float* weight_scales = weight_scales_ + first_query;
    float* const partials = work_.partials + first_query * stride;
    in_tiles<tile_columns(kRows)>(0, width / kWidth, [&](auto columns, int first) PACELINE_LAMBDA {
      Tile<kRows, columns.value, Sums> tile;
      for (int b = 0; b < now_.count; ++b) {
        const Stored* values = now_.blocks[b].values + first * kWidth;
        // A short last segment can prefetch only a few blocks, so the one before it does the rest.
        const Segment<Stored>& ahead = b < next_.count ? next_ : next_task_;
        const Stored* keys = first_query == 0 && b < ahead.count
                                 ? ahead.blocks[b].keys + first * kRunWords * kWidth
                                 : now_.blocks[b].values;
        // A weight of 0 cancels the integers of an unwritten position, but its floats may be NaN.
        const int words = kIntegers ? kRunWords : lesser(kWidth, now_.positions - b * kWidth);
#pragma GCC unroll 8
        for (int i = 0; i < words; ++i, values += width) {
          tile.add(weights + b * kRunWords + i, kSegment / kWord, [&](int c) PACELINE_LAMBDA {
            prefetch_line<kRows>(keys + (c * kRunWords + i) * kWidth);
            return values + c * kWidth;
          });
        }
      }
      tile.each([&](Sums sums, int r, int c) PACELINE_LAMBDA {
        const Merge merge{broadcast(ours[r]), broadcast(theirs[r])};
        float* out = partials + r * stride + (first + c) * kWidth;
        if constexpr (kIntegers) {
          store(out, merge(load(out), to_floats(sums) * broadcast(weight_scales[r])));
        } else {
          store(out, merge(load(out), sums));
        }
      });
    });
  }

  const Attention& work_;
  const int width_, queries_;
  Segment<Stored> now_, next_, next_task_;
  alignas(kCacheLine) float key_scales_[kSegment], value_peaks_[kSegment];

  // In the thread's scratch memory, by query.
  const Stored* query_words_;
  Stored* weights_;
  float* scores_;
  float *maxima_, *sums_, *segment_maxima_, *segment_sums_;  // the first two are of all so far
  float *our_scales_, *their_scales_, *query_scales_, *weight_scales_;
};

void attend(const Attention& work) {
  work.cache.half ? AttentionTask<Pair>(work).run() : AttentionTask<float>(work).run();
}

void merge_partials(float* partials, int count, size_t stride, int width, float* out) {
  float* ours = partials + width;
  for (int split = 1; split < count; ++split) {
    const float *later = partials + split * stride, *theirs = later + width;
    const Merge merge = merge_of(broadcast(ours[kPartialMax]), broadcast(theirs[kPartialMax]));
    for (int i = 0; i < width; i += kWidth) {
      store(partials + i, merge(load(partials + i), load(later + i)));
    }
    const Floats sum = merge(broadcast(ours[kPartialSum]), broadcast(theirs[kPartialSum]));
    ours[kPartialSum] = sum.part[0][0];
    ours[kPartialMax] = greater(ours[kPartialMax], theirs[kPartialMax]);
  }
  const Floats inverse = broadcast(1 / ours[kPartialSum]);
  for (int i = 0; i < width; i += kWidth) store(out + i, load(partials + i) * inverse);
}

}  // namespace
}  // namespace paceline
