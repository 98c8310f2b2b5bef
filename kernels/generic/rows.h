// Single passes over one row: RMS norm, rotary embedding, and the pieces that sampling is made of.
#pragma once

#include "floats.h"

namespace paceline {
namespace {

void rms_norm(const float* row, const float* weights, int size, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kWidth) {
    squares = multiply_add(load(row + i), load(row + i), squares);
  }
  const Floats scale = broadcast(1 / __builtin_sqrtf(reduce_sum(squares) / size + epsilon));
  for (int i = 0; i < size; i += kWidth) store(out + i, load(row + i) * scale * load(weights + i));
}

void rope(const float* __restrict head, const float* __restrict cos_sin, int head_dim, float scale,
          float* __restrict out) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = (head[i] * cos_sin[i] - head[half + i] * cos_sin[half + i]) * scale;
  }
  for (int i = 0; i < half; ++i) {
    out[half + i] = (head[half + i] * cos_sin[i] + head[i] * cos_sin[half + i]) * scale;
  }
}

float maximum(const float* values, int count) {
  Floats highest = broadcast(-kInfinity);
  for (int i = 0; i < count; i += kWidth) highest = greater(highest, load(values + i));
  return reduce_max(highest);
}

void exponentiate(const float* values, int count, float shift, float scale, float* out) {
  for (int i = 0; i < count; i += kWidth) {
    store(out + i, exponential((load(values + i) - broadcast(shift)) * broadcast(scale)));
  }
}

double sum_at_least(const float* values, int count, float floor, float* chunk_sums) {
  double total = 0;
  for (int first = 0; first < count; first += kSumChunk) {
    Floats sums{};
    for (int i = first; i < lesser(count, first + kSumChunk); i += kWidth) {
      sums = sums + if_less(load(values + i), broadcast(floor), Floats{}, load(values + i));
    }
    *chunk_sums = reduce_sum(sums);
    total += *chunk_sums++;
  }
  return total;
}

}  // namespace
}  // namespace paceline
