#include "input_samples.h"

#include <algorithm>
#include <cmath>

namespace paceline {

InputSamples::InputSamples(int inputs, int capacity)
    : capacity_(capacity),
      squares_(inputs),
      values_(size_t{1} * capacity * inputs),
      scales_(values_.size() / kBlock) {}

void InputSamples::record(const QuantizedBlock* row, int count) {
  const int blocks = inputs() / kBlock;
  for (; count > 0; --count, row += blocks) {
    double square = 0;
    for (int b = 0; b < blocks; ++b) {
      int sum = 0;
      for (const int value : row[b].values) sum += value * value;
      square += double{row[b].scale} * row[b].scale * sum;
    }
    if (!(square > 0) || !std::isfinite(square)) continue;
    const double length = std::sqrt(square);
    const size_t slot = seen_ < capacity_ ? seen_ : random_() % (seen_ + 1);  // reservoir sampling
    ++seen_;
    for (int b = 0; b < blocks; ++b) {
      const QuantizedBlock block = row[b];
      const float scale = block.scale / length;
      float* squares = &squares_[b * kBlock];
      for (int i = 0; i < kBlock; ++i)
        squares[i] += block.values[i] * block.values[i] * (scale * scale);
      if (slot < size_t(capacity_)) {
        scales_[slot * blocks + b] = scale;
        std::copy_n(block.values, kBlock, &values_[(slot * blocks + b) * kBlock]);
      }
    }
  }
}

void InputSamples::read(int row, float* out) const {
  const size_t first = size_t{1} * row * inputs();
  for (int i = 0; i < inputs(); ++i) out[i] = values_[first + i] * scales_[(first + i) / kBlock];
}

}  // namespace paceline
