#include "records.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>

#include "fields.h"
#include "matrices.h"

namespace nb = nanobind;

namespace paceline {
namespace {

void append_tokens(nb::handle row, int64_t first, int64_t end, std::vector<int>& out) {
  const auto tokens = field<nb::list>(row, "tokens");
  require(0 <= first && first <= end && end <= int64_t(tokens.size()),
          "a row reaches past its tokens");
  for (int64_t i = first; i < end; ++i) out.push_back(as<int>(tokens[i], "a token"));
}

std::vector<float> read_vector(nb::handle record, const char* name) {
  if (record.attr(name).is_none()) return {};
  const auto array = field<nb::ndarray<const float, nb::ndim<1>, nb::c_contig>>(record, name);
  return {array.data(), array.data() + array.size()};
}

// A packed block has its weights, and keeps the rest in its `description`.

Norm read_norm(nb::handle from) {
  return {read_vector(from, "weight"), field<float>(from, "eps"), read_vector(from, "bias")};
}

template <class Read>
auto read_optional(nb::handle from, Read read) -> std::optional<decltype(read(from))> {
  if (from.is_none()) return std::nullopt;
  return read(from);
}

std::optional<Norm> read_optional_norm(nb::handle record, const char* name) {
  return read_optional(record.attr(name), read_norm);
}

// The matrix NAME, and the vector NAME_bias if the block has one.
Linear read_linear(nb::handle record, const std::string& name) {
  Linear linear{read_matrix(record.attr(name.c_str()))};
  const std::string bias = name + "_bias";
  if (nb::hasattr(record, bias.c_str())) linear.bias = read_vector(record, bias.c_str());
  return linear;
}

bool is_a(nb::handle description, const char* kind) {
  return field<std::string>(description.type(), "__name__") == kind;
}

template <class Value>
Value named(nb::handle name, const char* unknown, const std::map<std::string, Value>& values) {
  const auto found = values.find(as<std::string>(name, "a name"));
  require(found != values.end(), unknown);
  return found->second;
}

Rope read_rope(nb::handle from) {
  if (from.is_none()) return {};
  return {field<std::vector<float>>(from, "frequencies"), field<float>(from, "scale")};
}

Activation read_activation(nb::handle from) {
  if (is_a(from, "ClampedSwiglu")) {
    return {Activation::kClampedSwiglu, field<float>(from, "alpha"), field<float>(from, "limit")};
  }
  return {named<Activation::Kind>(from, "an activation is unknown",
                                  {{"silu", Activation::kSilu},
                                   {"gelu", Activation::kGelu},
                                   {"exact_gelu", Activation::kExactGelu},
                                   {"relu", Activation::kRelu},
                                   {"tanh", Activation::kTanh},
                                   {"sigmoid", Activation::kSigmoid},
                                   {"identity", Activation::kIdentity}})};
}

QueryGrowth read_query_growth(nb::handle from) {
  return {field<float>(from, "rate"), field<int>(from, "period")};
}

Mixer read_mixer(nb::handle from) {
  const nb::object description = from.attr("description");
  const MixerShape shape = read_mixer_shape(description);
  if (const auto* delta = std::get_if<DeltaShape>(&shape)) {
    return GatedDeltaRule{*delta,
                          read_linear(from, "input"),
                          read_vector(from, "convolution"),
                          read_vector(from, "step_bias"),
                          read_vector(from, "decay_rates"),
                          read_norm(from.attr("norm")),
                          read_linear(from, "output"),
                          field<bool>(description, "tiled_values")};
  }
  if (const auto* convolution = std::get_if<ConvolutionShape>(&shape)) {
    return ShortConvolution{*convolution, read_linear(from, "input"),
                            read_vector(from, "convolution"), read_linear(from, "output")};
  }
  return SelfAttention{std::get<AttentionShape>(shape),
                       field<float>(description, "scale"),
                       read_rope(description.attr("rope")),
                       read_linear(from, "query_key_value"),
                       read_linear(from, "output"),
                       read_optional_norm(from, "query_norm"),
                       read_optional_norm(from, "key_norm"),
                       read_optional_norm(from, "value_norm"),
                       field<bool>(description, "gated"),
                       description.attr("value").is_none(),
                       read_vector(from, "sinks"),
                       read_optional(description.attr("query_growth"), read_query_growth)};
}

Mlp read_mlp(nb::handle from) {
  const nb::object description = from.attr("description");
  return {field<int>(description, "intermediate_size"), read_linear(from, "gate_up"),
          read_linear(from, "down"), read_activation(description.attr("activation"))};
}

Experts read_experts(nb::handle from) {
  const nb::object description = from.attr("description");
  Experts block{read_linear(from, "router"),
                {},
                field<int>(description, "experts_per_token"),
                field<bool>(description, "renormalize"),
                read_optional(from.attr("shared"), read_mlp),
                read_optional_norm(from, "router_norm"),
                field<float>(description, "router_scale"),
                read_vector(from, "expert_scales")};
  for (nb::handle expert : from.attr("experts")) block.experts.push_back(read_mlp(expert));
  return block;
}

FeedForwardBlock read_feed_forward(nb::handle from) {
  const nb::object description = from.attr("description");
  if (is_a(description, "Mlp")) return read_mlp(from);
  if (is_a(description, "Experts")) return read_experts(from);
  return MlpAndExperts{read_mlp(from.attr("mlp")), read_norm(from.attr("mlp_output_norm")),
                       read_norm(from.attr("experts_norm")), read_experts(from.attr("experts")),
                       read_norm(from.attr("experts_output_norm"))};
}

PerLayerInput read_per_layer_input(nb::handle from) {
  return {read_linear(from, "projection"), read_linear(from, "gate"), read_linear(from, "output"),
          read_norm(from.attr("output_norm"))};
}

PerLayerEmbedding read_per_layer_embedding(nb::handle from) {
  const nb::object description = from.attr("description");
  return {field<int>(description, "size"), read_embedding_table(from.attr("table")),
          read_norm(from.attr("norm")), read_activation(description.attr("activation"))};
}

Layer read_layer(nb::handle from) {
  return {read_norm(from.attr("mixer_norm")),
          read_mixer(from.attr("mixer")),
          read_norm(from.attr("feed_forward_norm")),
          read_feed_forward(from.attr("feed_forward")),
          field<float>(from.attr("description"), "residual_scale"),
          read_optional_norm(from, "mixer_output_norm"),
          read_optional_norm(from, "feed_forward_output_norm"),
          read_optional(from.attr("per_layer_input"), read_per_layer_input),
          field<float>(from, "output_scale")};
}

EncoderLayer read_encoder_layer(nb::handle from) {
  const nb::object mixer = from.attr("mixer"), attention = mixer.attr("description");
  const nb::object block = from.attr("feed_forward"), mlp = block.attr("description");
  return {read_norm(from.attr("mixer_norm")),
          {field<int>(attention, "heads"), field<int>(attention, "head_dim"),
           field<float>(attention, "scale"), read_linear(mixer, "query_key_value"),
           read_linear(mixer, "output")},
          read_norm(from.attr("feed_forward_norm")),
          {field<int>(mlp, "intermediate_size"), read_linear(block, "up"),
           read_linear(block, "down"), read_activation(mlp.attr("activation"))}};
}

Pooling read_pooling(nb::handle from) {
  using Mode = Pooling::Mode;
  const nb::object description = from.attr("description");
  const Mode mode = named<Mode>(description.attr("mode"), "a kind of pooling is unknown",
                                {{"cls", Mode::kFirst},
                                 {"lasttoken", Mode::kLast},
                                 {"mean", Mode::kMean},
                                 {"max", Mode::kMax}});
  Pooling pooling{mode, {}, field<bool>(description, "normalize")};
  for (nb::handle packed : from.attr("dense")) {
    const nb::object dense = packed.attr("description");
    pooling.dense.push_back({field<int>(dense, "size"), read_linear(packed, "linear"),
                             read_activation(dense.attr("activation"))});
  }
  return pooling;
}

Window read_window(nb::handle from) {
  return {field<int>(from, "start"), field<std::vector<int>>(from, "blocks")};
}

Recurrence read_recurrence(nb::handle from) {
  return {field<std::vector<int>>(from, "source"),
          field<decltype(Recurrence::targets)>(from, "targets")};
}

// The logits after each of a row's tokens score the next one, as far as the prompt goes.
void read_prompt_scoring(nb::handle row, const Row& span, int first_index, Step& step) {
  const auto top = field<std::optional<int>>(row, "prompt_logprobs");
  if (!top) return;
  const int64_t first = int64_t{span.start} + 1;
  const int64_t end = std::min<int64_t>(first + span.count, field<int>(row, "prompt_tokens"));
  std::vector<int> following;
  if (first < end) append_tokens(row, first, end, following);
  for (const int token : following) {
    Readout& readout = step.readouts.emplace_back();
    readout.index = first_index++;
    readout.given = token;
    readout.top = top;
  }
}

}  // namespace

MixerShape read_mixer_shape(nb::handle from) {
  const auto size = [&](const char* name) { return field<int>(from, name); };
  if (is_a(from, "GatedDeltaRule")) {
    return DeltaShape{size("key_heads"), size("value_heads"), size("key_dim"), size("value_dim"),
                      size("taps")};
  }
  if (is_a(from, "ShortConvolution")) return ConvolutionShape{size("channels"), size("taps")};
  return AttentionShape{size("heads"), size("kv_heads"), size("head_dim"),
                        field<std::optional<int>>(from, "window").value_or(kNoWindow),
                        field<std::optional<int>>(from, "kv_layer")};
}

Model read_model(nb::handle from) {
  const nb::object description = from.attr("description");
  Model model{field<int>(description, "hidden_size"),
              field<int>(description, "vocab_size"),
              read_embedding_table(from.attr("embedding")),
              field<float>(description, "embedding_scale"),
              {},
              read_norm(from.attr("final_norm")),
              from.attr("output").is_none() ? Linear{} : read_linear(from, "output"),
              field<float>(description, "logits_scale"),
              field<std::optional<float>>(description, "logits_cap"),
              read_optional(from.attr("per_layer_embedding"), read_per_layer_embedding),
              read_optional(from.attr("pooling"), read_pooling)};
  for (nb::handle layer : from.attr("layers")) model.layers.push_back(read_layer(layer));
  return model;
}

EncoderModel read_encoder_model(nb::handle from) {
  const nb::object description = from.attr("description"), encoder = description.attr("encoder");
  EncoderModel model{field<int>(description, "hidden_size"),
                     field<int>(description, "vocab_size"),
                     field<int>(encoder, "position_count"),
                     field<int>(encoder, "type_count"),
                     read_embedding_table(from.attr("embedding")),
                     read_embedding_table(from.attr("positions")),
                     read_embedding_table(from.attr("types")),
                     field<std::optional<int>>(encoder, "padding_token"),
                     {},
                     read_norm(from.attr("final_norm")),
                     read_pooling(from.attr("pooling"))};
  for (nb::handle layer : from.attr("layers")) model.layers.push_back(read_encoder_layer(layer));
  return model;
}

TextStep read_text_step(nb::handle from) {
  TextStep step;
  for (nb::handle row : from.attr("rows")) {
    require(field<int>(row, "start") == 0 && !row.attr("readout").is_none(),
            "an encoder takes only whole texts");
    const nb::object pooled = row.attr("readout").attr("pooled");
    step.texts.push_back({field<int>(row, "count"), field<int>(pooled, "first"),
                          field<std::optional<int>>(pooled, "second_text")});
    append_tokens(row, 0, step.texts.back().count, step.tokens);
  }
  return step;
}

Readout read_draw(nb::handle row, const std::vector<int>& drafts) {
  const nb::object from = row.attr("readout");
  const int64_t end = int64_t{field<int>(row, "start")} + field<int>(row, "count");
  Readout readout;
  readout.position = end + drafts.size();
  readout.labels = field<std::vector<int>>(from, "labels");
  readout.top = field<std::optional<int>>(from, "logprobs");
  if (!readout.top && !readout.labels.empty()) readout.top = 0;

  Draw& draw = readout.draw;
  draw.temperature = field<float>(from, "temperature");
  draw.top_k = field<int>(from, "top_k");
  draw.top_p = field<float>(from, "top_p");
  draw.min_p = field<float>(from, "min_p");
  draw.seed = field<uint64_t>(from, "seed");
  draw.choice = field<uint64_t>(from, "choice");
  draw.presence_penalty = field<float>(from, "presence_penalty");
  draw.frequency_penalty = field<float>(from, "frequency_penalty");
  draw.repetition_penalty = field<float>(from, "repetition_penalty");
  for (nb::handle entry : from.attr("logit_bias").attr("items")()) {
    draw.logit_bias.push_back(as<std::pair<int, float>>(entry, "logit_bias"));
  }
  const int prompt_tokens = field<int>(row, "prompt_tokens");
  if (draw.repetition_penalty != 1) append_tokens(row, 0, prompt_tokens, draw.prompt);
  if (draw.repetition_penalty != 1 || draw.presence_penalty != 0 || draw.frequency_penalty != 0) {
    const bool as_share = field<bool>(from, "frequency_as_share");
    append_tokens(row, as_share ? 0 : prompt_tokens, end, draw.answer);
    draw.answer.insert(draw.answer.end(), drafts.begin(), drafts.end());
    if (as_share) draw.frequency_penalty /= readout.position;
  }
  if (!row.attr("allowed").is_none()) {
    const auto mask =
        as<nb::bytes>(drafts.empty() ? nb::object(row.attr("allowed"))
                                     : nb::object(row.attr("draft_allowed")[drafts.size() - 1]),
                      "allowed");
    draw.allowed.assign(mask.c_str(), mask.c_str() + mask.size());
  }
  return readout;
}

Step read_step(nb::handle from) {
  Step step;
  step.copies = field<std::vector<std::pair<int, int>>>(from, "copies");
  for (nb::handle row : from.attr("rows")) {
    const int first_index = step.tokens.size();
    step.rows.push_back({field<int>(row, "start"), field<int>(row, "count"),
                         field<std::vector<int>>(row, "blocks"),
                         read_optional(row.attr("window"), read_window),
                         read_optional(row.attr("recurrence"), read_recurrence)});
    const Row& span = step.rows.back();
    append_tokens(row, span.start, int64_t{span.start} + span.count, step.tokens);
    read_prompt_scoring(row, span, first_index, step);
    if (row.attr("readout").is_none()) continue;
    std::vector<int> drafts;  // so far
    const auto add_draw = [&] {
      step.readouts.push_back(read_draw(row, drafts));
      step.readouts.back().index = step.tokens.size() - 1;
    };
    add_draw();
    for (const int draft : field<std::vector<int>>(row, "drafts")) {
      drafts.push_back(draft);
      step.tokens.push_back(draft);
      ++step.rows.back().count;
      add_draw();
    }
  }
  return step;
}

}  // namespace paceline
