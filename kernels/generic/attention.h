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
void remember_as(const CacheHead& cache, int block, int slot, const float* key,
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

void remember(const CacheHead& cache, int block, int slot, const float* key, const float* value) {
  (cache.half ? remember_as<Half> : remember_as<float>)(cache, block, slot, key, value);
}

// Turns one query's scores into weights. Those past `visible` become exactly 0, so a tile may run
// on to its last token's position without changing the sums of its earlier tokens.
PACELINE_INLINE void soften(float* scores, int visible, int blocks, float* statistics) {
  const Floats lanes = by_lane([](int i) { return i; });
  for (int i = visible / kWidth * kWidth; i < blocks * kWidth; i += kWidth) {
    store(scores + i, if_less(lanes, repeat(visible - i), load(scores + i), repeat(-kInfinity)));
  }
  Floats highest = load(scores), sums{};
  for (int b = 1; b < blocks; ++b) highest = greater(highest, load(scores + b * kWidth));
  const float maximum = maximum_of(highest);
  for (int b = 0; b < blocks; ++b) {
    const Floats weights = exponential(load(scores + b * kWidth) - repeat(maximum));
    store(scores + b * kWidth, weights);
    sums = sums + weights;
  }
  statistics[kPartialMax] = maximum;
  statistics[kPartialSum] = sum_of(sums);
}

PACELINE_INLINE void merge(float* into, const float* later, int width) {
  float* ours = into + width;
  const float* theirs = later + width;
  const float lead = ours[kPartialMax] - theirs[kPartialMax];
  const float shrink = exponential(repeat(-__builtin_fabsf(lead))).part[0][0];
  const float our_share = lead < 0 ? shrink : 1, their_share = lead < 0 ? 1 : shrink;
  for (int i = 0; i < width; i += kWidth) {
    store(into + i,
          multiply_add(load(into + i), repeat(our_share), load(later + i) * repeat(their_share)));
  }
  ours[kPartialSum] = ours[kPartialSum] * our_share + theirs[kPartialSum] * their_share;
  ours[kPartialMax] = greater(ours[kPartialMax], theirs[kPartialMax]);
}

// scores = queries x keys. It fetches each block's values meanwhile.
template <class Stored, int kRows>
__attribute__((noinline)) void score(const CacheHead& cache, const int* blocks, int count,
                                     const float* queries, float* scores) {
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

// partials = weights x values. It fetches from `upcoming`, one address a block, meanwhile.
template <class Stored, int kRows>
__attribute__((noinline)) void weigh(const CacheHead& cache, const int* blocks, int positions,
                                     const uintptr_t* upcoming, const float* weights,
                                     float* partials) {
  const int vectors = cache.width / kWidth;
  in_tiles<tile_columns(kRows)>(0, vectors, [&](auto columns, int first) PACELINE_LAMBDA {
    Tile<kRows, columns.value> tile;
    for (int b = 0; b * kWidth < positions; ++b) {
      const Stored* values = values_in<Stored>(cache, blocks[b]);
      const auto column = [&](int c) { return values + (first + c) * kWidth; };
      const auto keys = [&](int c) {
        return upcoming[b] + (first + c) * sizeof(Stored[kWidth][kWidth]);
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
  const int remaining = work.position + work.tokens - segment * kSegment;
  const int positions = lesser(kSegment, remaining), count = divide_up(positions, kWidth);
  const int* blocks = work.blocks + segment * kSegmentBlocks;
  float* scores = work.scratch;

  // Next come the keys of the following segment, or else of the following head's first.
  uintptr_t upcoming[kSegmentBlocks];
  for (int b = 0; b < count; ++b) {
    upcoming[b] = kSegment + b * kWidth < remaining
                      ? address_of(keys_in<Stored>(cache, blocks[kSegmentBlocks + b]))
                      : address_of(values_in<Stored>(cache, work.blocks[b]) + cache.width * kWidth);
  }

  in_tiles<kTileRows>(0, queries, [&](auto rows, int first) {
    score<Stored, rows.value>(cache, blocks, count, work.queries + first * cache.width,
                              scores + first * kSegment);
  });
  for (int q = 0; q < queries; ++q) {
    const int visible = work.position + q / work.queries_per_token + 1 - segment * kSegment;
    soften(scores + q * kSegment, visible, count, partials + q * stride + cache.width);
  }
  in_tiles<kTileRows>(0, queries, [&](auto rows, int first) {
    weigh<Stored, rows.value>(cache, blocks, positions, upcoming, scores + first * kSegment,
                              partials + first * stride);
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
    for (int q = 0; q < queries; ++q) merge(work.partials + q * stride, later + q * stride, width);
  }
}

void conclude(float* partials, int count, size_t stride, int width, float* out) {
  for (int i = 1; i < count; ++i) merge(partials, partials + i * stride, width);
  const Floats inverse = repeat(1 / partials[width + kPartialSum]);
  for (int i = 0; i < width; i += kWidth) store(out + i, load(partials + i) * inverse);
}

}  // namespace
}  // namespace paceline
