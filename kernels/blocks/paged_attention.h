// Attention over the paged KV cache, cut into tasks for the threads.
#pragma once

#include "../cache.h"
#include "../workspace.h"

namespace paceline {

class PagedAttention {
 public:
  PagedAttention(const Cache& cache, Workspace& work) : cache_(cache), work_(work) {}

  // The step must outlast its layers.
  void begin_step(const Step& step);

  // Later layers take only these of the step's tokens, which are in rising order.
  void keep(const std::vector<int>& tokens);

  // The first half of `run`. Doing it again for a token changes nothing.
  void fill_cache(const SelfAttention& block, int layer, const Input& input);

  void run(const SelfAttention& block, int layer, const Input& input, const Residual& residual);

 private:
  struct Token {
    const Row* row;
    int position;
    int first_partial = 0, splits = 0;  // 1 split, or one for each segment
  };

  struct Task {
    int first_token, tokens, kv_head;
    int first_segment, end_segment;
    int first_partial;
  };

  struct Angles {
    const Rope* rope;
    Rows<float> cos_sin;  // [token]: cosines and sines
    bool computed;        // for this step's tokens
  };

  void plan(const AttentionShape& shape);
  void plan_tile(int first_token, int tokens, bool by_segment);
  const Rows<float>& angles(const Rope& rope);
  void rope_and_store_kv(const SelfAttention& block, int layer, const float* cos_sin, int token,
                         int thread);
  void attend(int layer);
  float* merge_heads(const SelfAttention& block, int token, int thread);
  const float* normalized(const float* head, const std::optional<Norm>& norm, float* scratch) const;

  const Cache& cache_;
  Workspace& work_;

  AttentionShape shape_{};  // that the tasks were planned for
  int width_ = 0, queries_per_token_ = 0;
  std::vector<Token> tokens_;
  std::vector<Task> tasks_;
  int partials_per_head_ = 0;
  std::vector<Angles> angles_;  // one for each different rope

  Rows<float> projected_;           // [token]
  Rows<float> queries_;             // [kv head][token][query]
  Rows<float> partials_;            // [kv head][partial]
  Rows<float> scratch_, attended_;  // [thread]
};

}  // namespace paceline
