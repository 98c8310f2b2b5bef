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
size_t cache_block_bytes(const std::vector<HeadShape>& layers, bool half);

class PagedAttention {
 public:
  PagedAttention(const std::vector<Layer>& layers, Cache cache, const Kernels& kernels, Pool& pool);

  // Checks the step's blocks, and makes its block copies. The step must outlast its layers.
  void begin_step(const Step& step);

  // Plans the tasks and works out the rope's angles, unless an earlier layer's will do.
  void begin_layer(int layer);

  // Applies the rotary embedding to a token's queries and keys, and caches its keys and values.
  void rope_and_store_kv(int token, float* query_key_value, int thread);

  // Runs once every token is cached, because a row may read blocks that another row writes.
  void attend();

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
  void plan();
  void plan_tile(int first_token, int tokens, bool by_segment);
  void compute_angles(const Rope& rope);
  CacheHead head(int kv_head) const;
  const float* normalized(const float* head, const std::optional<Norm>& norm, float* scratch) const;

  const std::vector<Layer>& layers_;
  const Cache cache_;
  const Kernels& kernels_;
  Pool& pool_;
  size_t block_bytes_;
  std::vector<size_t> layer_offsets_;  // bytes into a block

  const Step* step_ = nullptr;
  int layer_ = 0;
  HeadShape shape_{};           // that the tasks were planned for
  const Rope* rope_ = nullptr;  // that `cos_sin_` was computed for
  int width_ = 0, queries_per_token_ = 0;

  std::vector<Token> tokens_;
  std::vector<Task> tasks_;
  int partials_per_head_ = 0;
  Rows<float> cos_sin_;   // [token]: cosines and sines
  Rows<float> queries_;   // [kv head][token][query]
  Rows<float> partials_;  // [kv head][partial]
  Rows<float> scratch_;   // [thread]
};

}  // namespace paceline
