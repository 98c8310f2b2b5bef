// The mixers that keep a state of fixed size: the gated delta rule, and the short convolution.
//
// Heads and channels never meet, so a task takes a few of them through all of one row's tokens.
#pragma once

#include "../cache.h"
#include "../workspace.h"

namespace paceline {

class RecurrentMixers {
 public:
  RecurrentMixers(const Cache& cache, Workspace& work) : cache_(cache), work_(work) {}

  // The step must outlast its layers.
  void begin_step(const Step& step);

  void run(const GatedDeltaRule& block, int layer, const Input& input, const Residual& residual);
  void run(const ShortConvolution& block, int layer, const Input& input, const Residual& residual);

 private:
  // Tokens of one row that a kernel takes at once. A run ends wherever a state is to be left.
  struct Run {
    int first_token, tokens;
    bool starts_sequence;
    // The blocks of the state before and after them. Null is the thread's own memory, for a state
    // that nobody asked for.
    const std::vector<int>*from, *to;
  };

  class States;

  void plan();
  template <class Task>
  void run_tasks(int tasks_per_row, const Task& task);
  void delta_rule(const GatedDeltaRule& block, int key_head, const Run& run, States& states,
                  float* scratch);
  void add_output(const Linear& output, int size, int tokens, const Residual& residual);

  const Cache& cache_;
  Workspace& work_;
  const Step* step_ = nullptr;
  std::vector<Run> runs_;
  std::vector<int> first_runs_;  // [row], and then the number of runs

  std::vector<float> query_scales_, key_scales_;
  Rows<float> projected_, mixed_;        // [token]
  Rows<float> scratch_, unkept_states_;  // [thread]
};

}  // namespace paceline
