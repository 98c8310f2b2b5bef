// The short convolution and the gated delta rule. In both, a vector's lanes are channels that never
// meet, so no sum runs across lanes.
#pragma once

#include "activations.h"
#include "tile.h"

namespace paceline {
namespace {

void convolve(const Convolution& work) {
  const int tail = work.taps - 1;
  for (int c = 0; c < work.channels; c += kWidth) {
    const int left = work.channels - c;
    Floats weights[kMaxTaps], inputs[kMaxTaps - 1 + kRecurrentTokens];
    for (int j = 0; j < work.taps; ++j) {
      weights[j] = load_up_to(work.weights + j * work.weight_stride + c, left);
    }
    for (int j = 0; j < tail; ++j) inputs[j] = load(work.from + c * tail + j * kWidth);
    for (int t = 0; t < work.tokens; ++t) {
      inputs[tail + t] = load_up_to(work.inputs + t * work.input_stride + c, left);
    }
    for (int t = 0; t < work.tokens; ++t) {
      Floats sum{};
      for (int j = 0; j < work.taps; ++j) sum = multiply_add(weights[j], inputs[t + j], sum);
      store(work.outputs + t * work.output_stride + c, work.silu ? times_sigmoid(sum, sum) : sum);
    }
    for (int j = 0; j < tail; ++j) store(work.to + c * tail + j * kWidth, inputs[work.tokens + j]);
  }
}

// A strip is the state of 16 values: 8 KiB as a rule, so it stays in the nearest cache while all
// the tokens pass over it. One pass updates it, reads it with the token's query, and reads it with
// the next token's key.
template <int kStrips>
__attribute__((noinline)) void delta_rule_strips(const DeltaRule& work, int first_strip) {
  const int key_dim = work.key_dim, key_stride = round_up(key_dim, kWidth);
  const size_t strip = size_t{kWidth} * key_dim;
  const float* from = work.from + first_strip * strip;
  float* const to = work.to + first_strip * strip;
  const auto each_strip = [](auto body) PACELINE_LAMBDA {
    PACELINE_UNROLL
    for (int s = 0; s < kStrips; ++s) body(s);
  };

  Floats recalled[kStrips] = {};  // what the state holds for the next key
  for (int i = 0; i < key_dim; ++i) {
    each_strip([&](int s) PACELINE_LAMBDA {
      recalled[s] =
          multiply_add(broadcast(work.keys[i]), load(from + s * strip + i * kWidth), recalled[s]);
    });
  }
  // A single token waits for memory, so the next strips are fetched while these are updated.
  const uintptr_t next_strips = address_of(from + kStrips * strip);

  for (int t = 0; t < work.tokens; ++t, from = to) {
    const float *query = work.queries + t * key_stride, *key = work.keys + t * key_stride;
    const float* next_key = t + 1 < work.tokens ? key + key_stride : key;
    float* values = work.values + t * round_up(work.value_dim, kWidth) + first_strip * kWidth;
    const Floats decay = broadcast(work.decays[t]), beta = broadcast(work.betas[t]);
    Floats delta[kStrips], result[kStrips];
    each_strip([&](int s) PACELINE_LAMBDA {
      delta[s] = (load(values + s * kWidth) - recalled[s] * decay) * beta;
      recalled[s] = result[s] = Floats{};
    });
    const auto update = [&](int i) PACELINE_LAMBDA {
      const Floats k = broadcast(key[i]), q = broadcast(query[i]), next = broadcast(next_key[i]);
      each_strip([&](int s) PACELINE_LAMBDA {
        const size_t at = s * strip + i * kWidth;
        const Floats state = multiply_add(k, delta[s], load(from + at) * decay);
        store(to + at, state);
        result[s] = multiply_add(q, state, result[s]);
        recalled[s] = multiply_add(next, state, recalled[s]);
      });
    };
    if (t == 0) {
      for (int i = 0; i < key_dim; ++i) {
        each_strip([&](int s)
                       PACELINE_LAMBDA { prefetch(next_strips + (i * kStrips + s) * kCacheLine); });
        update(i);
      }
    } else {
      _Pragma("GCC unroll 4") for (int i = 0; i < key_dim; ++i) update(i);
    }
    each_strip([&](int s) PACELINE_LAMBDA { store(values + s * kWidth, result[s]); });
  }
}

void delta_rule(const DeltaRule& work) {
  // Where a strip is one register wide, it alone has too few independent sums to keep the CPU busy.
  in_tiles<kParts == 1 ? 2 : 1>(0, divide_up(work.value_dim, kWidth), [&](auto strips, int first) {
    delta_rule_strips<strips.value>(work, first);
  });
}

}  // namespace
}  // namespace paceline
