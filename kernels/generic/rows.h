// Single passes over one row: norms, rotary positions, and the pieces that sampling is made of.
#pragma once

#include "floats.h"

namespace paceline {
namespace {

void normalize(const float* row, const float* weights, int size, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kWidth) {
    squares = multiply_add(load(row + i), load(row + i), squares);
  }
  const Floats scale = repeat(1 / __builtin_sqrtf(sum_of(squares) / size + epsilon));
  for (int i = 0; i < size; i += kWidth) store(out + i, load(row + i) * scale * load(weights + i));
}

void rotate(const float* __restrict head, const float* __restrict turn, int head_dim, float scale,
            float* __restrict out) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = (head[i] * turn[i] - head[half + i] * turn[half + i]) * scale;
  }
  for (int i = 0; i < half; ++i) {
    out[half + i] = (head[half + i] * turn[i] + head[i] * turn[half + i]) * scale;
  }
}

float maximum(const float* values, int count) {
  Floats highest = repeat(-kInfinity);
  for (int i = 0; i < count; i += kWidth) highest = greater(highest, load(values + i));
  return maximum_of(highest);
}

void exponentiate(const float* values, int count, float shift, float scale, float* out) {
  for (int i = 0; i < count; i += kWidth) {
    store(out + i, exponential((load(values + i) - repeat(shift)) * repeat(scale)));
  }
}

double tally(const float* values, int count, float floor, float* chunk_sums) {
  double total = 0;
  for (int first = 0; first < count; first += kTallyChunk) {
    Floats sums{};
    for (int i = first; i < lesser(count, first + kTallyChunk); i += kWidth) {
      sums = sums + if_less(load(values + i), repeat(floor), Floats{}, load(values + i));
    }
    total += * chunk_sums++ = sum_of(sums);
  }
  return total;
}

}  // namespace
}  // namespace paceline
