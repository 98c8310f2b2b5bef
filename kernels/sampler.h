// From one row of logits to a token and its logprobs, without sorting the vocabulary.
#pragma once

#include "buffer.h"
#include "kernels.h"
#include "model.h"

namespace paceline {

// Each thread has its own.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  static void check(const Readout& readout, int vocab_size);

  // `logits` is padded to whole vectors. Returns nothing if they are not numbers.
  std::optional<Reading> read(float* logits, const Readout& readout);

 private:
  using Entry = std::pair<int, float>;

  const float* process_logits(const float* logits, const Draw& draw);
  int sample(const float* logits, float highest, const Draw& draw, int position);
  int pick_by_weight(float floor, double fraction);
  double weight_at_least(float floor);
  std::vector<Entry> top_k(const float* values, int count) const;

  const Kernels& kernels_;
  const int vocab_size_, padded_size_;
  Buffer<float> weights_;
  std::vector<float> chunk_sums_;
};

}  // namespace paceline
