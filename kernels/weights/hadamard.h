// The transform of generic/quantize.h in plain loops, for code that is built for every CPU.
#pragma once

#include "../formats.h"

namespace paceline {

// `values` is [kGroup][kColumns], and each column is transformed. Twice gives kGroup times itself.
template <int kColumns = 1>
void hadamard(float* values) {
  for (int run = kColumns; run < kGroup * kColumns; run *= 2) {
    for (float* low = values; low < values + kGroup * kColumns; low += 2 * run) {
      for (int i = 0; i < run; ++i) {
        const float a = low[i], b = low[i + run];
        low[i] = a + b;
        low[i + run] = a - b;
      }
    }
  }
}

}  // namespace paceline
