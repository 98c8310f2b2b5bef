#include "records.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace nb = nanobind;

namespace paceline {
namespace {

template <class Value>
Value as(nb::handle value, const char* name) {
  Value result{};
  if (!nb::try_cast(value, result)) {
    throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
  }
  return result;
}

template <class Value>
Value field(nb::handle record, const char* name) {
  return as<Value>(record.attr(name), name);
}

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

Embedding read_embedding_table(nb::handle from) {
  const auto type = field<std::string>(from, "dtype");
  require(type == "BF16" || type == "F16" || type == "F32", "the embedding's type is unknown");
  nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig> stored;
  require(nb::try_cast(from.attr("stored"), stored, /*convert=*/false),
          "the embedding must be contiguous bytes");
  return {type == "BF16"  ? Embedding::Type::kBfloat16
          : type == "F16" ? Embedding::Type::kFloat16
                          : Embedding::Type::kFloat32,
          reinterpret_cast<const std::byte*>(stored.data()), stored.size()};
}

// A packed block has its weights, and keeps the rest in its `description`.

Norm read_norm(nb::handle from) { return {read_vector(from, "weight"), field<float>(from, "eps")}; }

std::optional<Norm> read_optional_norm(nb::handle from) {
  if (from.is_none()) return std::nullopt;
  return read_norm(from);
}

Rope read_rope(nb::handle from) {
  if (from.is_none()) return {};
  return {field<std::vector<float>>(from, "frequencies"), field<float>(from, "scale")};
}

SelfAttention read_attention(nb::handle from) {
  const nb::object description = from.attr("description");
  return {read_head_shape(description),
          field<float>(description, "scale"),
          read_rope(description.attr("rope")),
          read_matrix(from.attr("query_key_value")),
          read_vector(from, "bias"),
          read_optional_norm(from.attr("query_norm")),
          read_optional_norm(from.attr("key_norm")),
          read_matrix(from.attr("output"))};
}

Mlp read_mlp(nb::handle from) {
  return {field<int>(from.attr("description"), "intermediate_size"),
          read_matrix(from.attr("gate_up")), read_matrix(from.attr("down"))};
}

std::variant<Mlp, Experts> read_feed_forward(nb::handle from) {
  if (!nb::hasattr(from, "experts")) return read_mlp(from);
  const nb::object description = from.attr("description");
  Experts block{read_matrix(from.attr("router")),
                {},
                field<int>(description, "experts_per_token"),
                field<bool>(description, "renormalize")};
  for (nb::handle expert : from.attr("experts")) block.experts.push_back(read_mlp(expert));
  return block;
}

Layer read_layer(nb::handle from) {
  return {read_norm(from.attr("mixer_norm")), read_attention(from.attr("mixer")),
          read_norm(from.attr("feed_forward_norm")), read_feed_forward(from.attr("feed_forward")),
          field<float>(from.attr("description"), "residual_scale")};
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

HeadShape read_head_shape(nb::handle from) {
  return {field<int>(from, "heads"), field<int>(from, "kv_heads"), field<int>(from, "head_dim")};
}

Matrix read_matrix(nb::handle from) {
  const auto format = field<Format>(from, "format");
  const int inputs = field<int>(from, "inputs");
  nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig> panels;
  require(nb::try_cast(from.attr("panels"), panels, /*convert=*/false),
          "a matrix's panels must be contiguous bytes");
  require(inputs > 0 && inputs % kGroup == 0 && panels.shape(1) == panel_bytes(format, inputs),
          "a matrix's panels do not fit its format and inputs");
  require(reinterpret_cast<uintptr_t>(panels.data()) % alignof(float) == 0,
          "a matrix is not aligned");
  return {format, inputs, int(panels.shape(0)), reinterpret_cast<const std::byte*>(panels.data())};
}

Model read_model(nb::handle from) {
  const nb::object description = from.attr("description");
  Model model{field<int>(description, "hidden_size"),
              field<int>(description, "vocab_size"),
              read_embedding_table(from.attr("embedding")),
              field<float>(description, "embedding_scale"),
              {},
              read_norm(from.attr("final_norm")),
              read_matrix(from.attr("output")),
              field<float>(description, "logits_scale")};
  for (nb::handle layer : from.attr("layers")) model.layers.push_back(read_layer(layer));
  return model;
}

Readout read_draw(nb::handle row) {
  const nb::object from = row.attr("readout");
  const int64_t end = int64_t{field<int>(row, "start")} + field<int>(row, "count");
  Readout readout;
  readout.position = end;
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
    append_tokens(row, prompt_tokens, end, draw.answer);
  }
  if (!row.attr("allowed").is_none()) {
    const auto mask = field<nb::bytes>(row, "allowed");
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
                         field<std::vector<int>>(row, "blocks")});
    const Row& span = step.rows.back();
    append_tokens(row, span.start, int64_t{span.start} + span.count, step.tokens);
    read_prompt_scoring(row, span, first_index, step);
    if (!row.attr("readout").is_none()) {
      step.readouts.push_back(read_draw(row));
      step.readouts.back().index = step.tokens.size() - 1;
    }
  }
  return step;
}

}  // namespace paceline
