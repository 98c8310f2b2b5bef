// One step of a dense decoder: tokens in, sampled tokens and logprobs out.
#pragma once

#include <chrono>

#include "paged_attention.h"
#include "sampler.h"

namespace paceline {

// Seconds spent so far on each kind of work.
struct Timings {
  double matmul = 0, attention = 0, rest = 0, sampling = 0;
};

// Runs one step at a time. It borrows the embedding, the matrices and the cache.
class Decoder {
 public:
  Decoder(Shape shape, Weights weights, Cache cache, const Kernels& kernels, int threads);

  std::vector<Reading> run(const Step& step);

  const Timings& timings() const { return timings_; }

 private:
  void embed(const std::vector<int>& tokens);
  void attention(int layer, int tokens);
  void mlp(const Layer& layer, int tokens);
  void logits_and_sample(const Readout* readouts, int count, Reading* readings);

  template <class Body>
  void for_each_row(int rows, const Body& body);
  template <class Source>
  void prepare_operand(const Matrix& matrix, int rows, const Source& source);
  const float* normalized(const float* hidden, const std::vector<float>& norm, int thread);
  void multiply(const Matrix& matrix, int rows, Epilogue epilogue, const Rows<float>& outputs);
  void add_elapsed(double& seconds);

  const Shape shape_;
  const Weights weights_;
  const Kernels& kernels_;
  Pool pool_;
  PagedAttention attention_;
  std::vector<Sampler> samplers_;

  Rows<float> hidden_, query_key_value_, inner_;  // [token]
  Rows<float> logits_;                            // [readout]
  Rows<float> scratch_;                           // [thread]
  Rows<std::byte> operands_;                      // the input of the next product

  Timings timings_;
  std::chrono::steady_clock::time_point timed_until_;
};

}  // namespace paceline
