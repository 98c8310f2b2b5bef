// One step of a decoder: tokens in, sampled tokens and logprobs out.
#pragma once

#include <chrono>

#include "paged_attention.h"
#include "routing.h"
#include "sampler.h"

namespace paceline {

// Seconds spent so far on each kind of work.
struct Timings {
  double matmul = 0, attention = 0, rest = 0, sampling = 0;
};

// Runs one step at a time. It borrows the embedding, the matrices and the cache.
class Decoder {
 public:
  Decoder(Model model, Cache cache, const Kernels& kernels, int threads);

  std::vector<Reading> run(const Step& step);

  const Timings& timings() const { return timings_; }

 private:
  // Adjacent rows of the operands that go through one matrix, and how that is cut into tasks.
  struct RowGroup {
    const Matrix* matrix;
    int first_row, rows;
    int first_task = 0, task_rows = 0, task_panels = 0;
  };

  void embed(const std::vector<int>& tokens);
  void attention(int layer, int tokens);
  void feed_forward(const Layer& layer, const Mlp& mlp, int tokens);
  void feed_forward(const Layer& layer, const Experts& block, int tokens);
  void route(const Layer& layer, const Experts& block, int first_token, int tokens);
  void logits_and_sample(const Readout* readouts, int count, Reading* readings);

  template <class Body>
  void for_each_row(int rows, const Body& body);
  template <class Source>
  void prepare_operand(const Matrix& matrix, int rows, const Source& source);
  void prepare_down_operand(const Mlp& mlp, int rows);
  const float* normalized(const float* hidden, const Norm& norm, int thread);
  void multiply(const Matrix& matrix, int rows, Epilogue epilogue, const Rows<float>& outputs,
                float scale = 1);
  void multiply_experts(const Experts& block, Matrix Mlp::* matrix, Epilogue epilogue,
                        const Rows<float>& outputs);
  void multiply_groups(Epilogue epilogue, const Rows<float>& outputs, float scale);
  void add_elapsed(double& seconds);

  const Model model_;
  const Kernels& kernels_;
  Pool pool_;
  PagedAttention attention_;
  Routing routing_;
  std::vector<Sampler> samplers_;

  Rows<float> hidden_, query_key_value_, router_logits_;  // [token]
  Rows<float> inner_, expert_outputs_;  // [token], or with experts [a token's choice]
  Rows<float> logits_;                  // [readout]
  Rows<float> scratch_;                 // [thread]
  Rows<std::byte> operands_;            // the input of the next product
  std::vector<RowGroup> groups_;        // of the next product

  Timings timings_;
  std::chrono::steady_clock::time_point timed_until_;
};

}  // namespace paceline
