#include "pooling.h"

#include <cmath>

namespace paceline {
namespace {

constexpr double kLeastLength = 1e-12;  // PyTorch's, by which a vector of zeros stays one

}  // namespace

const Rows<float>& Pooler::begin_step(int texts) {
  pooled_.reserve(texts, round_up(work_.hidden_size, kGroup));
  return pooled_;
}

Vectors Pooler::finish(const Pooling& pooling, int texts) {
  int size = work_.hidden_size;
  for (const Dense& dense : pooling.dense) {
    work_.prepare_operand(dense.linear, texts, size, [&](int text, int) { return pooled_[text]; });
    size = dense.size;
    projected_.reserve(texts, round_up(size, kGroup));
    work_.multiply(dense.linear, texts, {Epilogue::kStore, projected_});
    for (int text = 0; text < texts; ++text) {
      work_.kernels.activate(dense.activation, size, projected_[text]);
    }
    std::swap(pooled_, projected_);
  }
  Vectors vectors{{}, size};
  for (int text = 0; text < texts; ++text) {
    const float* row = pooled_[text];
    double squares = 0;
    for (int i = 0; i < size; ++i) squares += double{row[i]} * row[i];
    if (!std::isfinite(squares)) {
      throw std::runtime_error("the model's vectors are not finite numbers");
    }
    const double length = pooling.normalize ? std::max(std::sqrt(squares), kLeastLength) : 1;
    for (int i = 0; i < size; ++i) vectors.values.push_back(row[i] / length);
  }
  work_.add_elapsed(work_.timings.rest);
  return vectors;
}

}  // namespace paceline
