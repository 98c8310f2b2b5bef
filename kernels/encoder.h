// One step of an encoder: whole texts in, a vector for each out. Nothing is kept between steps.
#pragma once

#include "blocks/pooling.h"

namespace paceline {

// Runs one step at a time. It borrows the embeddings, the matrices and the threads.
class Encoder {
 public:
  Encoder(EncoderModel model, const Kernels& kernels, Pool& pool);

  Vectors pool(const TextStep& step);

  const Timings& timings() const { return work_.timings; }

 private:
  struct Span {
    int first, count;
  };

  struct TokenPlace {
    int position, type;
  };

  // Some of a text's queries, in one head.
  struct AttentionTask {
    Span text;
    int head, first_query, end_query;
  };

  void begin_step(const TextStep& step);
  void embed(const std::vector<int>& tokens);
  void project(const Norm& norm, const Linear& linear, Rows<float>& outputs);
  void multiply(const Linear& linear, const Rows<float>& inputs, const Output& output);
  void attend(const TextSelfAttention& block, bool only_pooled);
  void keep_pooled_tokens();
  void feed_forward(const EncoderLayer& layer);
  void pool_text(Span span, float* out) const;

  const EncoderModel model_;
  Workspace work_;
  Pooler pooler_;

  int tokens_ = 0;  // that are still computed
  std::vector<TokenPlace> places_;
  std::vector<Span> texts_, pooled_;  // each text's tokens, and those of them that are pooled
  std::vector<int> short_texts_;
  std::vector<AttentionTask> tasks_;
  Rows<float> hidden_, projected_, mixed_;  // [token]
  Rows<float> scratch_;                     // [thread]
};

}  // namespace paceline
