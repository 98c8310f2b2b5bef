#include "decoder.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "embedding.h"

namespace paceline {
namespace {

constexpr int kReadoutsAtOnce = 64;  // bounds the memory for logits

// The last layer that leaves something in the cache. The first layer always does.
int last_caching_layer(const Model& model) {
  for (int layer = model.layers.size() - 1;; --layer) {
    const auto* attention = std::get_if<SelfAttention>(&model.layers[layer].mixer);
    if (!attention || !attention->shape.kv_layer) return layer;
  }
}

}  // namespace

Decoder::Decoder(Model model, CacheMemory memory, const Kernels& kernels, Pool& pool)
    : model_(checked(std::move(model))),
      last_caching_layer_(last_caching_layer(model_)),
      work_(kernels, pool, model_.hidden_size),
      cache_(mixer_shapes(model_), memory),
      attention_(cache_, work_),
      recurrent_(cache_, work_),
      feed_forward_(work_),
      per_layer_inputs_(model_, work_),
      pooler_(work_) {
  for (int thread = 0; thread < pool.threads(); ++thread)
    samplers_.emplace_back(kernels, model_.vocab_size);
}

std::vector<Reading> Decoder::run(const Step& step) {
  require(!model_.pooling, "this model has no output layer");
  forward(step);
  const int readouts = step.readouts.size();
  std::vector<Reading> readings(readouts);
  for (int first = 0; first < readouts; first += kReadoutsAtOnce) {
    logits_and_sample(&step.readouts[first], std::min(kReadoutsAtOnce, readouts - first),
                      &readings[first]);
  }
  return readings;
}

Vectors Decoder::pool(const Step& step) {
  require(model_.pooling.has_value(), "this model does not pool");
  forward(step);
  const int texts = step.readouts.size();
  if (texts == 0) return {};
  const Rows<float>& vectors = pooler_.begin_step(texts);
  work_.for_each_row(texts, [&](int text, int thread) {
    std::copy_n(final_state(step.readouts[text], thread), model_.hidden_size, vectors[text]);
  });
  return pooler_.finish(*model_.pooling, texts);
}

// Leaves the hidden states of the tokens that have readouts.
void Decoder::forward(const Step& step) {
  const int tokens = step.tokens.size();
  for (const int token : step.tokens) {
    require(token >= 0 && token < model_.vocab_size, "a token is outside the vocabulary");
  }
  for (const Readout& readout : step.readouts) {
    require(readout.index >= 0 && readout.index < tokens, "a readout is outside the step");
    Sampler::check(readout, model_.vocab_size);
  }
  work_.start_timing();
  cache_.begin_step(step);
  if (tokens == 0) return;

  kept_.resize(tokens);
  std::iota(kept_.begin(), kept_.end(), 0);
  attention_.begin_step(step);
  recurrent_.begin_step(step);
  embed(step.tokens);
  for (int layer = 0; layer < int(model_.layers.size()); ++layer) {
    layer == last_caching_layer_ ? mix_and_keep_readouts(layer, step) : mix(layer);
    if (kept_.empty()) return;
    feed_forward(layer);
  }
}

float* Decoder::final_state(const Readout& readout, int thread) {
  const auto kept = std::lower_bound(kept_.begin(), kept_.end(), readout.index);
  return work_.normalized(hidden_[kept - kept_.begin()], model_.final_norm, thread);
}

void Decoder::embed(const std::vector<int>& tokens) {
  hidden_.reserve(tokens.size(), round_up(model_.hidden_size, kWidth));
  for (size_t i = 0; i < tokens.size(); ++i) {
    read_embedding(model_.embedding, tokens[i], model_.hidden_size, hidden_[i]);
    for (int j = 0; j < model_.hidden_size; ++j) hidden_[i][j] *= model_.embedding_scale;
    std::fill(hidden_[i] + model_.hidden_size, hidden_[i + 1], 0.0f);
  }
  if (model_.per_layer_embedding) per_layer_inputs_.begin_step(tokens, hidden_);
}

// Runs block(Residual), and adds its result to the hidden state, through `norm` if there is one.
template <class Block>
void Decoder::add_block(const std::optional<Norm>& norm, float scale, const Block& block) {
  if (!norm) return block(Residual{hidden_, scale});
  block(work_.cleared(branch_, kept_.size()));
  work_.add_normalized(branch_, kept_.size(), *norm, {hidden_, scale});
}

void Decoder::mix(int index) {
  const Layer& layer = model_.layers[index];
  const Input input{hidden_, int(kept_.size()), layer.mixer_norm};
  add_block(layer.mixer_output_norm, layer.residual_scale, [&](const Residual& residual) {
    if (const auto* attention = std::get_if<SelfAttention>(&layer.mixer)) {
      attention_.run(*attention, index, input, residual);
    } else if (const auto* delta_rule = std::get_if<GatedDeltaRule>(&layer.mixer)) {
      recurrent_.run(*delta_rule, index, input, residual);
    } else {
      recurrent_.run(std::get<ShortConvolution>(layer.mixer), index, input, residual);
    }
  });
}

void Decoder::feed_forward(int index) {
  const Layer& layer = model_.layers[index];
  const int tokens = kept_.size();
  add_block(layer.feed_forward_output_norm, layer.residual_scale, [&](const Residual& residual) {
    feed_forward_.run(layer.feed_forward, {hidden_, tokens, layer.feed_forward_norm}, residual);
  });
  if (layer.per_layer_input) {
    per_layer_inputs_.run(index, hidden_, kept_, work_.cleared(branch_, tokens));
    work_.add_normalized(branch_, tokens, layer.per_layer_input->output_norm, {hidden_});
  }
  if (const float scale = layer.output_scale; scale != 1) {
    work_.for_each_row(tokens, [&](int token, int) {
      std::for_each(hidden_[token], hidden_[token + 1], [=](float& value) { value *= scale; });
    });
  }
}

// Once a token has left all that it will in the cache, the rest of the model only serves to predict
// the next one. Where many layers reuse an earlier one's keys and values, that is most of the work.
void Decoder::mix_and_keep_readouts(int index, const Step& step) {
  const Layer& layer = model_.layers[index];
  const auto* attention = std::get_if<SelfAttention>(&layer.mixer);
  // The few tokens that go on are projected twice, which costs less than attending with them all.
  const bool early = attention && 4 * step.readouts.size() < kept_.size();
  if (early) {
    attention_.fill_cache(*attention, index, {hidden_, int(kept_.size()), layer.mixer_norm});
  } else {
    mix(index);
  }
  keep_tokens_with_readouts(step);
  if (early && !kept_.empty()) mix(index);
}

void Decoder::keep_tokens_with_readouts(const Step& step) {
  kept_.clear();
  for (const Readout& readout : step.readouts) kept_.push_back(readout.index);
  std::sort(kept_.begin(), kept_.end());
  kept_.erase(std::unique(kept_.begin(), kept_.end()), kept_.end());
  hidden_.keep(kept_);
  attention_.keep(kept_);
}

void Decoder::logits_and_sample(const Readout* readouts, int count, Reading* readings) {
  logits_.reserve(count, odd_stride(model_.output.matrix.panels));
  work_.prepare_operand(model_.output, count, model_.hidden_size,
                        [&](int i, int thread) { return final_state(readouts[i], thread); });
  work_.multiply(model_.output, count, {Epilogue::kStore, logits_, model_.logits_scale});

  std::atomic<const char*> error{nullptr};
  work_.pool.run(count, [&](int i, int thread) {
    if (model_.logits_cap)
      work_.kernels.soft_cap(logits_[i], model_.vocab_size, *model_.logits_cap);
    try {
      if (auto reading = samplers_[thread].read(logits_[i], readouts[i])) {
        readings[i] = std::move(*reading);
      } else {
        error = "the model's logits are not finite numbers, or a mask allows no token";
      }
    } catch (const std::bad_alloc&) {
      error = "there is no memory left to sample with";
    }
  });
  work_.add_elapsed(work_.timings.sampling);
  if (error) throw std::runtime_error(error);
}

}  // namespace paceline
