// One step of a decoder: tokens in, sampled tokens and logprobs out.
#pragma once

#include "blocks/feed_forward.h"
#include "blocks/paged_attention.h"
#include "blocks/per_layer_inputs.h"
#include "blocks/pooling.h"
#include "blocks/recurrence.h"
#include "sampler.h"

namespace paceline {

// Runs one step at a time. It borrows the embedding, the matrices, the cache and the threads.
class Decoder {
 public:
  Decoder(Model model, CacheMemory memory, const Kernels& kernels, Pool& pool);

  std::vector<Reading> run(const Step& step);
  // For a model that embeds: a vector for each readout.
  Vectors pool(const Step& step);

  const Timings& timings() const { return work_.timings; }

 private:
  void forward(const Step& step);
  float* final_state(const Readout& readout, int thread);
  void embed(const std::vector<int>& tokens);
  template <class Block>
  void add_block(const std::optional<Norm>& norm, float scale, const Block& block);
  void mix(int layer);
  void feed_forward(int layer);
  void mix_and_keep_readouts(int layer, const Step& step);
  void keep_tokens_with_readouts(const Step& step);
  void logits_and_sample(const Readout* readouts, int count, Reading* readings);

  const Model model_;
  const int last_caching_layer_;
  Workspace work_;
  Cache cache_;
  PagedAttention attention_;
  RecurrentMixers recurrent_;
  FeedForward feed_forward_;
  PerLayerInputs per_layer_inputs_;
  Pooler pooler_;
  std::vector<Sampler> samplers_;

  std::vector<int> kept_;        // the step's tokens that are still computed, by their index in it
  Rows<float> hidden_, branch_;  // [kept token]
  Rows<float> logits_;           // [readout]
};

}  // namespace paceline
