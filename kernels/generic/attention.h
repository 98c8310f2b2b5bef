// Attention over a paged cache. A prompt's chunk and a single new token take the same path, and
// both read their own keys back from the cache, so where a prompt was cut cannot matter.
#pragma once

#include "tile.h"

namespace paceline {
namespace {

constexpr int kSegmentBlocks = kSegment / kWidth;

template <class Stored>
PACELINE_INLINE Stored* keys_in(const CacheHead& cache, int block) {
  return reinterpret_cast<Stored*>(cache.base + block * cache.block_bytes);
}

template <class Stored>
PACELINE_INLINE Stored* values_in(const CacheHead& cache, int block) {
  return keys_in<Stored>(cache, block) + cache.width * kWidth;
}

template <class Stored>
void store_kv_as(const CacheHead& cache, int block, int slot, const float* key,
                 const float* value) {
  Stored* keys = keys_in<Stored>(cache, block) + slot;
  Stored* values = values_in<Stored>(cache, block) + slot * cache.width;
  for (int i = 0; i < cache.width; i += kWidth) {
    Stored converted[kWidth];
    store(converted, load(key + i));
    PACELINE_UNROLL
    for (int j = 0; j < kWidth; ++j) keys[(i + j) * kWidth] = converted[j];
    store(values + i, load(value + i));
  }
}

void store_kv(const CacheHead& cache, int block, int slot, const float* key, const float* value) {
  (cache.half ? store_kv_as<Half> : store_kv_as<float>)(cache, block, slot, key, value);
}

// One query's softmax, not yet divided by its sum. The masks make the weights outside [first, end)
// exactly 0, so all of a tile's tokens can run over the same positions with no change of a sum. A
// query that sees none of them gets the lowest maximum, and so counts for nothing in a merge.
PACELINE_INLINE void softmax(float* scores, int first, int end, int blocks, float* statistics) {
  const Floats lanes = by_lane([](int i) { return i; }), masked = broadcast(-kInfinity);
  for (int i = 0; i < lesser(first, blocks * kWidth); i += kWidth) {
    store(scores + i, if_less(lanes, broadcast(first - i), masked, load(scores + i)));
  }
  for (int i = end / kWidth * kWidth; i < blocks * kWidth; i += kWidth) {
    store(scores + i, if_less(lanes, broadcast(end - i), load(scores + i), masked));
  }
  Floats highest = broadcast(-__FLT_MAX__), sums{};
  for (int b = 0; b < blocks; ++b) highest = greater(highest, load(scores + b * kWidth));
  const float maximum = reduce_max(highest);
  for (int b = 0; b < blocks; ++b) {
    const Floats weights = exponential(load(scores + b * kWidth) - broadcast(maximum));
    store(scores + b * kWidth, weights);
    sums = sums + weights;
  }
  statistics[kPartialMax] = maximum;
  statistics[kPartialSum] = reduce_sum(sums);
}

// Online softmax: the side with the smaller maximum is rescaled to the other's before they add up.
PACELINE_INLINE void merge_partial(float* into, const float* later, int width) {
  float* ours = into + width;
  const float* theirs = later + width;
  const float max_difference = ours[kPartialMax] - theirs[kPartialMax];
  const float rescale = exponential(broadcast(-__builtin_fabsf(max_difference))).part[0][0];
  const float our_scale = max_difference < 0 ? rescale : 1,
              their_scale = max_difference < 0 ? 1 : rescale;
  for (int i = 0; i < width; i += kWidth) {
    store(into + i, multiply_add(load(into + i), broadcast(our_scale),
                                 load(later + i) * broadcast(their_scale)));
  }
  ours[kPartialSum] = ours[kPartialSum] * our_scale + theirs[kPartialSum] * their_scale;
  ours[kPartialMax] = greater(ours[kPartialMax], theirs[kPartialMax]);
}

// scores = queries x keys. Meanwhile it prefetches each block's values.
template <class Stored, int kRows>
__attribute__((noinline)) void attention_scores(const CacheHead& cache, const int* blocks,
                                                int count, const float* queries, float* scores) {
  in_tiles<tile_columns(kRows)>(0, count, [&](auto columns, int first) PACELINE_LAMBDA {
    const Stored* keys[columns.value];
    for (int c = 0; c < columns.value; ++c) keys[c] = keys_in<Stored>(cache, blocks[first + c]);
    Tile<kRows, columns.value> tile;
    const auto column = [&](int c) { return keys[c]; };
    const auto values = [&](int c) { return address_of(keys[c] + cache.width * kWidth); };
    tile.add(queries, cache.width, column, kWidth, cache.head_dim, values);
    tile.store_to(scores + first * kWidth, kSegment);
  });
}

// partials = weights x values. Meanwhile it prefetches from one address for each block.
template <class Stored, int kRows>
__attribute__((noinline)) void weighted_values(const CacheHead& cache, const int* blocks,
                                               int positions, const uintptr_t* prefetch_from,
                                               const float* weights, float* partials) {
  const int vectors = cache.width / kWidth;
  in_tiles<tile_columns(kRows)>(0, vectors, [&](auto columns, int first) PACELINE_LAMBDA {
    Tile<kRows, columns.value> tile;
    for (int b = 0; b * kWidth < positions; ++b) {
      const Stored* values = values_in<Stored>(cache, blocks[b]);
      const auto column = [&](int c) { return values + (first + c) * kWidth; };
      const auto keys = [&](int c) {
        return prefetch_from[b] + (first + c) * sizeof(Stored[kWidth][kWidth]);
      };
      tile.add(weights + b * kWidth, kSegment, column, cache.width,
               lesser(kWidth, positions - b * kWidth), keys);
    }
    tile.store_to(partials + first * kWidth, partial_floats(cache.width));
  });
}

template <class Stored>
void attend_segment(const Attention& work, int segment, float* partials) {
  const CacheHead& cache = work.cache;
  const int queries = work.tokens * work.queries_per_token, stride = partial_floats(cache.width);
  // Blocks before the first token's window may belong to another sequence by now.
  const int oldest = first_visible(work.position, work.window) / kWidth * kWidth;
  const int begin = greater(segment * kSegment, oldest), end = work.position + work.tokens;
  const int positions = lesser((segment + 1) * kSegment, end) - begin;
  const int count = divide_up(positions, kWidth);
  float* scores = work.scratch;

  // The keys that are read next: the next segment's, or after the last one, the next head's.
  int blocks[kSegmentBlocks];
  uintptr_t prefetch_from[kSegmentBlocks];
  for (int b = 0; b < count; ++b) {
    blocks[b] = block_at(work.table, begin + b * kWidth);
    const int next = (segment + 1) * kSegment + b * kWidth;
    prefetch_from[b] =
        next < end
            ? address_of(keys_in<Stored>(cache, block_at(work.table, next)))
            : address_of(values_in<Stored>(cache, block_at(work.table, oldest + b * kWidth)) +
                         cache.width * kWidth);
  }

  in_tiles<kTileRows>(0, queries, [&](auto rows, int first) {
    attention_scores<Stored, rows.value>(cache, blocks, count, work.queries + first * cache.width,
                                         scores + first * kSegment);
  });
  for (int q = 0; q < queries; ++q) {
    const int position = work.position + q / work.queries_per_token;
    softmax(scores + q * kSegment, first_visible(position, work.window) - begin,
            position + 1 - begin, count, partials + q * stride + cache.width);
  }
  in_tiles<kTileRows>(0, queries, [&](auto rows, int first) {
    weighted_values<Stored, rows.value>(cache, blocks, positions, prefetch_from,
                                        scores + first * kSegment, partials + first * stride);
  });
}

void attend(const Attention& work) {
  const auto segment_into = work.cache.half ? attend_segment<Half> : attend_segment<float>;
  const int queries = work.tokens * work.queries_per_token;
  const int width = work.cache.width, stride = partial_floats(width);
  float* later = work.scratch + queries * kSegment;
  segment_into(work, work.first_segment, work.partials);
  for (int segment = work.first_segment + 1; segment < work.end_segment; ++segment) {
    segment_into(work, segment, later);
    for (int q = 0; q < queries; ++q)
      merge_partial(work.partials + q * stride, later + q * stride, width);
  }
}

void merge_partials(float* partials, int count, size_t stride, int width, float* out) {
  for (int i = 1; i < count; ++i) merge_partial(partials, partials + i * stride, width);
  const Floats inverse = broadcast(1 / partials[width + kPartialSum]);
  for (int i = 0; i < width; i += kWidth) store(out + i, load(partials + i) * inverse);
}

}  // namespace
}  // namespace paceline
