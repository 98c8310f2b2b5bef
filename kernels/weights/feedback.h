// Error feedback, as in GPTQ: the weights that are still to be rounded make up for the errors of
// those that have been, as far as real inputs can tell.
//
// GPTQ needs the inputs' whole covariance, which for 8,192 inputs is 268 MB and slow to invert.
// Here it is a diagonal D plus that of a few hundred sampled rows X, so a row of errors e costs
//
//   e D e + |X e|^2
//
// All that the blocks rounded so far pass on is then s = X e, one number for each sample. With R
// for block b and those after it, the cheapest change to block b is -D^-1 X_b^T M s, where
// M = (I + X_R D^-1 X_R^T)^-1. Woodbury's identity gives each block's M from the next one's.
#pragma once

#include <vector>

#include "../kernels.h"
#include "input_samples.h"

namespace paceline {

class Feedback {
 public:
  // `input_scales` are those of the rotated matrix (formats.h).
  Feedback(const Kernels& kernels, const InputSamples& samples, const float* input_scales);

  int inputs() const { return rows_.size() / samples_; }

  // The outputs of a panel share a state, [sample][16 outputs], which starts as zeros.
  int state_floats() const { return samples_ * kWidth; }

  // `weights` and `errors` are one block's: [kBlock][16 outputs].
  void adjust(int block, const float* state, float* weights) const;
  void add_errors(int block, const float* errors, float* state) const;

 private:
  void find_gains(const std::vector<float>& diagonal);
  void multiply(const float* rows, int count, const float* panels, int panel_count, int depth,
                Epilogue epilogue, float scale, float* out) const;

  const Kernels& kernels_;
  const int samples_;         // a multiple of kWidth; the padding holds zeros
  std::vector<float> rows_;   // X, as [block][sample][kBlock]
  std::vector<float> gains_;  // [block][kBlock][sample]
};

}  // namespace paceline
