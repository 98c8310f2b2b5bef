// Single passes over one row: norms, rotary embedding, gates, and the pieces of sampling.
#pragma once

#include "activations.h"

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

void layer_norm(const float* weights, const float* biases, int size, float epsilon, float* values) {
  Floats sums{}, squares{};
  for (int i = 0; i < size; i += kWidth) sums = sums + load(values + i);
  const Floats mean = broadcast(reduce_sum(sums) / size), lanes = by_lane([](int i) { return i; });
  for (int i = 0; i < size; i += kWidth) {
    Floats centred = load(values + i) - mean;
    if (size - i < kWidth) centred = if_less(lanes, broadcast(size - i), centred, Floats{});
    squares = multiply_add(centred, centred, squares);
  }
  const Floats scale = broadcast(1 / __builtin_sqrtf(reduce_sum(squares) / size + epsilon));
  for (int i = 0; i < size; i += kWidth) {
    const Floats scaled = (load(values + i) - mean) * scale;
    store(values + i, multiply_add(scaled, load(weights + i), load(biases + i)));
  }
}

void activate(const Activation& given, int size, float* values) {
  const Activation activation = given;  // a copy, which the stores cannot change
  for (int i = 0; i < size; i += kWidth) store(values + i, activated(activation, load(values + i)));
}

void rope(const float* __restrict head, const float* __restrict cos_sin, int pairs, int head_dim,
          float scale, float* __restrict out) {
  for (int i = 0; i < pairs; ++i) {
    out[i] = (head[i] * cos_sin[i] - head[pairs + i] * cos_sin[pairs + i]) * scale;
  }
  for (int i = 0; i < pairs; ++i) {
    out[pairs + i] = (head[pairs + i] * cos_sin[i] + head[i] * cos_sin[pairs + i]) * scale;
  }
  for (int i = 2 * pairs; i < head_dim; ++i) out[i] = head[i] * scale;
}

void add_scaled(const float* row, int size, float scale, float* out) {
  for (int i = 0; i < size; i += kWidth) {
    store(out + i, multiply_add(load(row + i), broadcast(scale), load(out + i)));
  }
}

void apply_gate(const Activation& activation, const float* gates, int size, float* values) {
  for (int i = 0; i < size; i += kWidth) {
    const Floats gate = activated(activation, load_up_to(gates + i, size - i));
    store_up_to(values + i, size - i, gated(activation, gate, load_up_to(values + i, size - i)));
  }
}

void soft_cap(float* values, int size, float cap) {
  for (int i = 0; i < size; i += kWidth) {
    store(values + i, hyperbolic_tangent(load(values + i) * broadcast(1 / cap)) * broadcast(cap));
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
