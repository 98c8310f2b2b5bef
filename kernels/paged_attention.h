// Owns the layout of the KV cache, and cuts a step's attention into tasks for the threads.
#pragma once

#include "buffer.h"
#include "kernels.h"
#include "model.h"
#include "pool.h"

namespace paceline {

struct Cache {
  std::byte* data;
  size_t bytes;
  bool half;
};

// A block holds 16 positions of every layer: [layer][head][keys, values]. So a block that is never
// used is never touched, and a copy of one is a single run of bytes.
size_t cache_block_bytes(int layers, int kv_heads, int head_dim, bool half);

class PagedAttention {
 public:
  PagedAttention(const Shape& shape, int layers, Cache cache, const Kernels& kernels, Pool& pool);

  // Checks the step's blocks, makes its block copies, and plans the tasks that every layer runs.
  void begin(const Step& step);

  // Applies the rotary embedding to a token's queries and keys, and caches its keys and values.
  void rope_and_store_kv(int layer, const Layer& weights, int token, float* query_key_value,
                         int thread);

  // Runs once every token is cached, because a row may read blocks that another row writes.
  void attend(int layer);

  // Merges a token's partial results, and writes its heads side by side.
  void merge_heads(int token, float* out, int thread);

 private:
  struct Token {
    const int* blocks;
    int position;
    int first_partial, splits;  // 1 split, or one for each segment
  };

  struct Task {
    int first_token, tokens, kv_head;
    int first_segment, end_segment;
    int first_partial;
  };

  void check(const Step& step) const;
  void plan(const Step& step);
  void plan_tile(int first_token, int tokens, bool by_segment);
  CacheHead head(int layer, int kv_head) const;
  const float* normalized(const float* head, const std::vector<float>& norm, float* scratch) const;

  const Shape& shape_;
  const Cache cache_;
  const Kernels& kernels_;
  Pool& pool_;
  const int width_, queries_per_token_;
  const size_t block_bytes_;

  std::vector<Token> tokens_;
  std::vector<Task> tasks_;
  int partials_per_head_ = 0;
  Rows<float> cos_sin_;   // [token]: cosines and sines
  Rows<float> queries_;   // [kv head][token][query]
  Rows<float> partials_;  // [kv head][partial]
  Rows<float> scratch_;   // [thread]
};

}  // namespace paceline
