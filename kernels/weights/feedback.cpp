#include "feedback.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "hadamard.h"

namespace paceline {
namespace {

constexpr float kLeastVariance = 0.05f;  // of the mean, for inputs that the text hardly used

// at(input, output), laid out as a float32 matrix (formats.h).
template <class At>
void fill_panels(int inputs, int outputs, float* panels, At at) {
  for (int first = 0; first < outputs; first += kWidth) {
    for (int input = 0; input < inputs; ++input) {
      for (int lane = 0; lane < kWidth; ++lane) *panels++ = at(input, first + lane);
    }
  }
}

// Gauss-Jordan elimination in place. The matrix is positive definite, so it needs no pivoting.
void invert(double (&matrix)[kBlock][kBlock]) {
  for (int pivot = 0; pivot < kBlock; ++pivot) {
    const double inverse = 1 / matrix[pivot][pivot];
    matrix[pivot][pivot] = 1;
    for (double& value : matrix[pivot]) value *= inverse;
    for (int row = 0; row < kBlock; ++row) {
      if (row == pivot) continue;
      const double factor = std::exchange(matrix[row][pivot], 0.0);
      for (int i = 0; i < kBlock; ++i) matrix[row][i] -= factor * matrix[pivot][i];
    }
  }
}

}  // namespace

Feedback::Feedback(const Kernels& kernels, const InputSamples& samples, const float* input_scales)
    : kernels_(kernels),
      samples_(round_up(std::max(1, samples.kept()), kWidth)),
      rows_(size_t{1} * samples_ * samples.inputs()),
      gains_(rows_.size()) {
  const int inputs = samples.inputs();
  if (samples.kept() == 0) return;
  // The rotation spreads a group's variance evenly over its inputs.
  std::vector<float> variances(inputs / kGroup);
  double total = 0;
  for (int i = 0; i < inputs; ++i) {
    const float variance =
        samples.squares()[i] / samples.seen() * input_scales[i] * input_scales[i];
    variances[i / kGroup] += variance;
    total += variance;
  }
  // Only D's ratio to X matters, so both are scaled to keep the numbers near 1.
  const double mean = total / variances.size();
  const float weight = 1 / std::sqrt(mean * samples.kept());
  std::vector<float> row(inputs), diagonal(inputs / kBlock);
  for (size_t b = 0; b < diagonal.size(); ++b)
    diagonal[b] = variances[b * kBlock / kGroup] / mean + kLeastVariance;
  for (int sample = 0; sample < samples.kept(); ++sample) {
    samples.read(sample, row.data());
    for (int i = 0; i < inputs; ++i) row[i] *= input_scales[i] * weight;
    for (int i = 0; i < inputs; i += kGroup) hadamard(&row[i]);
    for (int i = 0; i < inputs; i += kBlock) {
      std::copy_n(&row[i], kBlock, &rows_[size_t{1} * i * samples_ + sample * kBlock]);
    }
  }
  find_gains(diagonal);
}

// With V = X_b^T M, a block's gains are (d I + V X_b)^-1 V, and M then loses V^T times them.
void Feedback::find_gains(const std::vector<float>& diagonal) {
  const int n = samples_;
  std::vector<float> m(n * n), v(kBlock * n), panels(kBlock * n), rows(kBlock * n);
  fill_panels(n, n, m.data(), [](int i, int j) { return i == j; });
  for (int block = diagonal.size() - 1; block >= 0; --block) {
    const float* x = &rows_[size_t{1} * block * kBlock * n];
    float* gains = &gains_[size_t{1} * block * kBlock * n];
    for (int i = 0; i < kBlock * n; ++i) rows[i % kBlock * n + i / kBlock] = x[i];
    multiply(rows.data(), kBlock, m.data(), n / kWidth, n, Epilogue::kStore, 1, v.data());

    float square[kBlock][kBlock];
    double inverse[kBlock][kBlock];
    fill_panels(n, kBlock, panels.data(), [&](int t, int i) { return x[t * kBlock + i]; });
    multiply(v.data(), kBlock, panels.data(), kBlock / kWidth, n, Epilogue::kStore, 1, square[0]);
    for (int i = 0; i < kBlock; ++i) {
      for (int j = 0; j < kBlock; ++j)
        inverse[i][j] = (square[i][j] + square[j][i]) / 2 + (i == j) * diagonal[block];
    }
    invert(inverse);
    for (int i = 0; i < kBlock; ++i) std::copy_n(inverse[i], kBlock, square[i]);
    fill_panels(kBlock, n, panels.data(), [&](int i, int t) { return v[i * n + t]; });
    multiply(square[0], kBlock, panels.data(), n / kWidth, kBlock, Epilogue::kStore, 1, gains);

    for (int i = 0; i < kBlock * n; ++i) rows[i] = v[i % kBlock * n + i / kBlock];
    fill_panels(kBlock, n, panels.data(), [&](int i, int t) { return gains[i * n + t]; });
    for (int first = 0; first < n; first += kWidth) {
      multiply(rows.data(), n, &panels[first * kBlock], 1, kBlock, Epilogue::kAdd, -1,
               &m[first * n]);
    }
  }
}

void Feedback::adjust(int block, const float* state, float* weights) const {
  multiply(&gains_[size_t{1} * block * kBlock * samples_], kBlock, state, 1, samples_,
           Epilogue::kAdd, -1, weights);
}

void Feedback::add_errors(int block, const float* errors, float* state) const {
  multiply(&rows_[size_t{1} * block * kBlock * samples_], samples_, errors, 1, kBlock,
           Epilogue::kAdd, 1, state);
}

// The kernels' sums have one order, which a BLAS library does not promise.
void Feedback::multiply(const float* rows, int count, const float* panels, int panel_count,
                        int depth, Epilogue epilogue, float scale, float* out) const {
  const Matrix matrix{Format::kFloat32, depth, panel_count,
                      reinterpret_cast<const std::byte*>(panels)};
  kernels_.multiply({matrix, 0, panel_count, reinterpret_cast<const std::byte*>(rows), count,
                     epilogue, scale, out, size_t{kWidth} * panel_count});
}

}  // namespace paceline
