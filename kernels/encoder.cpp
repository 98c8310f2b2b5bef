#include "encoder.h"

#include "embedding.h"

namespace paceline {
namespace {

constexpr int kQueriesPerTask = 256;  // each task copies its text's keys and values
constexpr int kShortTextTokens = 8;

bool pools_one_token(const Pooling& pooling) {
  return pooling.mode == Pooling::Mode::kFirst || pooling.mode == Pooling::Mode::kLast;
}

}  // namespace

Encoder::Encoder(EncoderModel model, const Kernels& kernels, Pool& pool)
    : model_(checked(std::move(model))), work_(kernels, pool, model_.hidden_size), pooler_(work_) {}

Vectors Encoder::pool(const TextStep& step) {
  work_.start_timing();
  begin_step(step);
  if (texts_.empty()) return {};
  embed(step.tokens);
  for (const EncoderLayer& layer : model_.layers) {
    // Once the last attention has read them, the tokens that are not pooled have done their part.
    const bool only_pooled = &layer == &model_.layers.back() && pools_one_token(model_.pooling);
    const TextSelfAttention& attention = layer.attention;
    project(layer.attention_norm, attention.query_key_value, projected_);
    attend(attention, only_pooled);
    if (only_pooled) keep_pooled_tokens();
    work_.prepare_operand(attention.output, tokens_, attention.heads * attention.head_dim,
                          [&](int token, int) { return mixed_[token]; });
    multiply(attention.output, mixed_, {Epilogue::kAdd, hidden_});
    feed_forward(layer);
  }
  const int texts = texts_.size();
  const Rows<float>& vectors = pooler_.begin_step(texts);
  work_.pool.run(texts, [&](int text, int) { pool_text(pooled_[text], vectors[text]); });
  return pooler_.finish(model_.pooling, texts);
}

void Encoder::begin_step(const TextStep& step) {
  places_.clear(), texts_.clear(), pooled_.clear(), short_texts_.clear();
  for (const Text& text : step.texts) {
    const int first = places_.size();
    require(text.count > 0 && size_t(text.count) <= step.tokens.size() - first,
            "a text is empty, or reaches past the step's tokens");
    require(text.first_pooled >= 0 && text.first_pooled < text.count, "a text pools no token");
    int next_position = model_.padding_token ? *model_.padding_token + 1 : 0;
    for (int i = 0; i < text.count; ++i) {
      const int token = step.tokens[first + i];
      require(token >= 0 && token < model_.vocab_size, "a token is outside the vocabulary");
      places_.push_back({token == model_.padding_token ? token : next_position++,
                         text.second_text && i >= *text.second_text});
      require(places_.back().position < model_.position_count, "a text is too long for the model");
      require(places_.back().type < model_.type_count, "the model has no type for a second text");
    }
    const int skipped =
        model_.pooling.mode == Pooling::Mode::kLast ? text.count - 1 : text.first_pooled;
    if (text.count <= kShortTextTokens) short_texts_.push_back(texts_.size());
    texts_.push_back({first, text.count});
    pooled_.push_back(
        {first + skipped, pools_one_token(model_.pooling) ? 1 : text.count - skipped});
  }
  tokens_ = places_.size();
}

void Encoder::embed(const std::vector<int>& tokens) {
  const int size = model_.hidden_size;
  hidden_.reserve(tokens_, odd_stride(round_up(size, kGroup) / kWidth));
  scratch_.reserve(work_.pool.threads(), round_up(size, kWidth));
  work_.for_each_row(tokens_, [&](int token, int thread) {
    float *hidden = hidden_[token], *addend = scratch_[thread];
    read_embedding(model_.embedding, tokens[token], size, hidden);
    for (const auto& [table, row] : {std::pair{&model_.types, places_[token].type},
                                     std::pair{&model_.positions, places_[token].position}}) {
      read_embedding(*table, row, size, addend);
      work_.kernels.add_scaled(addend, size, 1, hidden);
    }
    std::fill(hidden + size, hidden_[token + 1], 0.0f);
  });
}

// The norm replaces the hidden state, so the block's result is added to what the block has read.
void Encoder::project(const Norm& norm, const Linear& linear, Rows<float>& outputs) {
  work_.prepare_operand(linear, tokens_, model_.hidden_size, [&](int token, int) {
    work_.kernels.layer_norm(norm.weight.data(), norm.bias.data(), model_.hidden_size, norm.eps,
                             hidden_[token]);
    return hidden_[token];
  });
  outputs.reserve(tokens_, odd_stride(round_up(linear.matrix.panels, kGroup / kWidth)));
  multiply(linear, hidden_, {Epilogue::kStore, outputs});
}

// Over a text of a word or two, rounding errors have no chance to average out. So what int8 has
// rounded away from its inputs is multiplied too, which leaves only the error of the weights.
void Encoder::multiply(const Linear& linear, const Rows<float>& inputs, const Output& output) {
  work_.multiply(linear, tokens_, output);
  if (linear.matrix.format != Format::kInt8 || short_texts_.empty()) return;
  work_.for_each_row(short_texts_.size(), [&](int index, int) {
    const Span text = texts_[short_texts_[index]];
    for (int token = text.first; token < text.first + text.count; ++token) {
      work_.kernels.prepare_remainder(linear.matrix, inputs[token], work_.operands[token]);
    }
  });
  const Linear without_bias{linear.matrix, {}};
  std::vector<RowGroup> groups;
  for (const int index : short_texts_) {
    const Span text = texts_[index];
    if (groups.empty() || groups.back().first_row + groups.back().rows < text.first) {
      groups.push_back({&without_bias, text.first, 0});
    }
    groups.back().rows += text.count;
  }
  work_.multiply(groups, {Epilogue::kAdd, output.rows});
}

void Encoder::attend(const TextSelfAttention& block, bool only_pooled) {
  int longest = 0;
  tasks_.clear();
  for (size_t i = 0; i < texts_.size(); ++i) {
    const Span text = texts_[i], queries = only_pooled ? pooled_[i] : text;
    longest = std::max(longest, text.count);
    const int begin = queries.first - text.first, end = begin + queries.count;
    for (int first = begin; first < end; first += kQueriesPerTask) {
      for (int head = 0; head < block.heads; ++head) {
        tasks_.push_back({text, head, first, std::min(end, first + kQueriesPerTask)});
      }
    }
  }
  const int size = block.heads * block.head_dim, part = round_up(size, kWidth);
  mixed_.reserve(tokens_, odd_stride(round_up(size, kGroup) / kWidth));
  scratch_.reserve(work_.pool.threads(), text_attention_scratch_floats(longest, block.head_dim));
  work_.pool.run(tasks_.size(), [&](int index, int thread) {
    const auto& [text, head, first_query, end_query] = tasks_[index];
    const float* queries = projected_[text.first] + head * block.head_dim;
    work_.kernels.attend_within_text(
        {queries, queries + part, queries + 2 * part, projected_.stride(), text.count,
         block.head_dim, first_query, end_query, block.scale,
         block.output.matrix.format == Format::kInt8, mixed_[text.first] + head * block.head_dim,
         mixed_.stride(), scratch_[thread]});
  });
  work_.add_elapsed(work_.timings.attention);
}

void Encoder::keep_pooled_tokens() {
  std::vector<int> kept;
  for (Span& span : pooled_) kept.push_back(std::exchange(span.first, kept.size()));
  hidden_.keep(kept);
  mixed_.keep(kept);
  texts_ = pooled_;
  tokens_ = kept.size();
}

void Encoder::feed_forward(const EncoderLayer& layer) {
  const PlainMlp& mlp = layer.mlp;
  project(layer.mlp_norm, mlp.up, projected_);
  work_.prepare_operand(mlp.down, tokens_, mlp.intermediate_size, [&](int token, int) {
    work_.kernels.activate(mlp.activation, mlp.intermediate_size, projected_[token]);
    return projected_[token];
  });
  multiply(mlp.down, projected_, {Epilogue::kAdd, hidden_});
}

void Encoder::pool_text(Span span, float* out) const {
  const Norm& norm = model_.final_norm;
  const int size = model_.hidden_size;
  for (int token = span.first; token < span.first + span.count; ++token) {
    float* row = hidden_[token];
    work_.kernels.layer_norm(norm.weight.data(), norm.bias.data(), size, norm.eps, row);
    if (token == span.first) {
      std::copy_n(row, round_up(size, kWidth), out);
    } else if (model_.pooling.mode == Pooling::Mode::kMax) {
      for (int i = 0; i < size; ++i) out[i] = std::max(out[i], row[i]);
    } else {
      work_.kernels.add_scaled(row, size, 1, out);
    }
  }
  if (model_.pooling.mode == Pooling::Mode::kMean) {
    for (int i = 0; i < size; ++i) out[i] /= span.count;
  }
}

}  // namespace paceline
