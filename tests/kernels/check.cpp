// Runs a small random model on every instruction set, with no Python, so that it can also run
// under an emulator or a sanitizer. tests/runners holds the portable path to transformers; this
// holds the others to the portable path.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>

#include "../../kernels/decoder.h"
#include "../../kernels/encoder.h"
#include "../../kernels/weights/ggml.h"
#include "../../kernels/weights/rounding.h"
#include "../../kernels/weights/superblock.h"

namespace paceline {
extern const Kernels kAvx512Vnni, kAvxVnni, kPortable;
}
using namespace paceline;

namespace {

// No size is a multiple of a tile.
constexpr int kHidden = 70, kVocabulary = 101, kTokens = 150, kPerLayer = 21;
constexpr int kLayers = 7, kWindow = 21;

int failures = 0;

void expect(bool holds, const char* name, const char* what) {
  if (holds) return;
  std::printf("FAILED %s: %s\n", name, what);
  ++failures;
}

class RandomModel {
 public:
  RandomModel(const Kernels& kernels, Format format) : kernels_(kernels), format_(format) {
    const Rope whole{{1, .5, .2, .1, .05, .02, .01, .005, .002}}, partial{{.7, .3, .1}, 1.2f};
    // No two layers are alike, so whatever one leaves behind for the next shows.
    std::vector<Layer> layers{
        layer({experts(19, 3, false), attention({6, 2, 18}, whole)}, 1),
        layer({mlp(150), attention({3, 3, 34}, {})}, 0.5f),
        layer({experts_with_extras(), delta_rule({2, 4, 19, 35, 4})}, 0.5f),
        layer({mlp(37, {Activation::kGelu}), attention_with_extras({6, 3, 18, kWindow}, partial)},
              0.7f),
        layer({mlp_and_experts(), convolution({150, 3})}, 0.5f),
        layer({experts(5, 2, true), attention({6, 3, 18, kWindow, 3}, whole)}, 0.7f),
        layer({mlp(21), attention({3, 3, 34, kNoWindow, 1}, partial)}, 0.7f)};
    for (Layer* each : {&layers[3], &layers[6]}) {
      each->mixer_output_norm = norm(kHidden);
      each->feed_forward_output_norm = norm(kHidden);
      each->per_layer_input = {linear(kPerLayer, kHidden), linear(kPerLayer, kHidden),
                               linear(kHidden, kPerLayer), norm(kHidden)};
      each->output_scale = 0.9f;
    }
    model = {kHidden,
             kVocabulary,
             embedding(kHidden),
             1.5f,
             layers,
             norm(kHidden),
             linear(kVocabulary, kHidden),
             0.8f,
             5.0f,
             PerLayerEmbedding{
                 kPerLayer, embedding(kLayers * kPerLayer), norm(kPerLayer), {Activation::kGelu}}};
  }

  // Its positions and types are rows of tables as tall as the vocabulary.
  EncoderModel encoder(Pooling::Mode mode) {
    const auto layer = [&](int heads, int head_dim, int inner, Activation::Kind activation) {
      const int size = heads * head_dim;
      return EncoderLayer{layer_norm(),
                          {heads, head_dim, 0.2f, linear(3 * round_up(size, kWidth), kHidden),
                           linear(kHidden, size)},
                          layer_norm(),
                          {inner, linear(inner, kHidden), linear(kHidden, inner), {activation}}};
    };
    return {kHidden,
            kVocabulary,
            kVocabulary,
            kVocabulary,
            embedding(kHidden),
            embedding(kHidden),
            embedding(kHidden),
            1,
            {layer(2, 35, 83, Activation::kExactGelu), layer(5, 7, 21, Activation::kRelu)},
            layer_norm(),
            {mode, {{37, linear(37, kHidden), {Activation::kTanh}}}, true}};
  }

  Model model;
  std::deque<std::vector<std::byte>> packed;

 private:
  std::vector<float> values(int count, float size) {
    std::vector<float> result(round_up(count, kWidth));
    std::generate_n(result.begin(), count, [&] { return size * (random_() % 2001 / 1e3f - 1); });
    return result;
  }

  Norm norm(int size) { return {values(size, 1), 1e-5f}; }

  Norm layer_norm() { return {values(kHidden, 1), 1e-5f, values(kHidden, 0.5f)}; }

  Embedding embedding(int size) {
    if (has_blocks(format_))
      return {Embedding::Type::kMatrix, nullptr, 0, matrix(kVocabulary, size)};
    const std::vector<float>& table = tables_.emplace_back(values(kVocabulary * size, 1));
    return {Embedding::Type::kFloat32, reinterpret_cast<const std::byte*>(table.data()),
            sizeof(float) * kVocabulary * size};
  }

  // Braces draw their random numbers in order. Arguments would give each platform its own model.
  struct Blocks {
    FeedForwardBlock feed_forward;
    Mixer mixer;
  };

  Layer layer(const Blocks& blocks, float residual_scale) {
    return {norm(kHidden), blocks.mixer, norm(kHidden), blocks.feed_forward, residual_scale};
  }

  SelfAttention attention(AttentionShape shape, const Rope& rope) {
    const int queries = shape.heads * shape.head_dim;
    const int keys = shape.kv_layer ? 0 : round_up(shape.kv_heads * shape.head_dim, kWidth);
    return {shape,
            0.2f,
            rope,
            linear(round_up(queries, kWidth) + 2 * keys, kHidden),
            linear(kHidden, queries),
            norm(shape.head_dim),
            norm(shape.head_dim)};
  }

  SelfAttention attention_with_extras(AttentionShape shape, const Rope& rope) {
    SelfAttention block = attention(shape, rope);
    block.gated = block.keys_as_values = true;
    block.query_key_value =
        linear(round_up(2 * shape.heads * shape.head_dim, kWidth) + shape.kv_heads * shape.head_dim,
               kHidden);
    block.value_norm = norm(shape.head_dim);
    block.sinks = values(shape.heads, 1);
    block.query_growth = {0.1f, 40};
    return block;
  }

  GatedDeltaRule delta_rule(DeltaShape shape) {
    const int mixed = shape.value_heads * shape.value_dim;
    const int channels = 2 * shape.key_heads * shape.key_dim + mixed;
    return {shape,
            linear(round_up(channels, kWidth) + round_up(mixed, kWidth) + 2 * kWidth, kHidden),
            values(shape.taps * channels, 1),
            values(shape.value_heads, 1),
            std::vector<float>(kWidth, 0.1f),
            norm(shape.value_dim),
            linear(kHidden, mixed)};
  }

  ShortConvolution convolution(ConvolutionShape shape) {
    return {shape, linear(3 * round_up(shape.channels, kWidth), kHidden),
            values(shape.taps * shape.channels, 1), linear(kHidden, shape.channels)};
  }

  Mlp mlp(int size, Activation activation = {}) {
    return {size, linear(2 * round_up(size, kWidth), kHidden), linear(kHidden, size), activation};
  }

  Experts experts(int count, int per_token, bool renormalize, Activation activation = {}) {
    Experts block{linear(count, kHidden), {}, per_token, renormalize};
    for (int expert = 0; expert < count; ++expert) block.experts.push_back(mlp(21, activation));
    return block;
  }

  // A token takes all of these, so that no rounding can send it to another.
  Experts experts_with_extras() {
    Experts block = experts(3, 3, true, {Activation::kClampedSwiglu, 1.7f, 0.6f});
    block.router = linear(kWidth + 1, kHidden);
    block.shared = mlp(70);
    block.router_norm = norm(kHidden);
    block.router_scale = 0.7f;
    block.expert_scales = values(3, 1);
    return block;
  }

  MlpAndExperts mlp_and_experts() {
    return {mlp(37), norm(kHidden), norm(kHidden), experts(2, 2, true), norm(kHidden)};
  }

  Linear linear(int outputs, int inputs) {
    return {matrix(outputs, inputs), values(outputs, 0.1f)};
  }

  Matrix matrix(int outputs, int inputs) {
    const int padded = round_up(inputs, kGroup), panels = divide_up(outputs, kWidth);
    const size_t bytes = panel_bytes(format_, padded);
    std::vector<float> rows(panels * kWidth * padded);
    for (int row = 0; row < outputs; ++row) {
      std::copy_n(values(inputs, 0.2f).begin(), inputs, &rows[row * padded]);
    }
    std::byte* data = packed.emplace_back(panels * bytes).data();
    if (has_blocks(format_)) {  // rotated, and fitted to a few inputs
      const Matrix plain{format_, padded, panels, data};
      InputSamples samples(padded, 3);
      std::vector<QuantizedBlock> operand(padded / kBlock);
      for (int row = 0; row < 5; ++row) {
        kernels_.prepare_operand(plain, values(padded, 1).data(),
                                 reinterpret_cast<std::byte*>(operand.data()));
        samples.record(operand.data(), 1);
      }
      const Feedback feedback(kPortable, samples, input_scales_.data());
      round_rows(format_, rows.data(), outputs, padded, input_scales_.data(), &feedback, data);
      return {format_, padded, panels, data, nullptr, input_scales_.data()};
    }
    for (int panel = 0; panel < panels; ++panel) {
      kernels_.pack(format_, &rows[panel * kWidth * padded], padded, data + panel * bytes);
    }
    return {format_, padded, panels, data};
  }

  const Kernels& kernels_;
  const Format format_;
  std::mt19937 random_{1};
  std::deque<std::vector<float>> tables_;
  const std::vector<float> input_scales_ = std::vector<float>(kSuperblock, 0.1f);
};

// Two sequences' blocks of every kind, which lie interleaved. All that is not theirs is NaN.
class TwoSequences {
 public:
  TwoSequences(const Model& model, bool half)
      : layout_(mixer_shapes(model), half),
        half_(half),
        cache_(2 * (kSpans * (1 + layout_.window_blocks) + 2 * layout_.state_blocks) *
                   layout_.block_bytes,
               kNan) {}

  CacheMemory memory() { return {cache_.data(), cache_.size(), half_}; }

  // It leaves a second state halfway, and has lost the blocks that its window has passed.
  Row row(int sequence, int start, int count) {
    const auto blocks = [&](int first, int end) {
      std::vector<int> result;
      for (int i = first; i < end; ++i) result.push_back(2 * i + sequence);
      return result;
    };
    const int passed = first_visible(start, kWindow) / kWidth, states = layout_.state_blocks;
    const int window_at = kSpans + passed * layout_.window_blocks;
    const int state_at = kSpans * (1 + layout_.window_blocks);
    for (const int block : blocks(kSpans, window_at)) {
      std::fill_n(&cache_[block * layout_.block_bytes], layout_.block_bytes, kNan);
    }
    Recurrence recurrence{blocks(state_at, state_at + states)};
    if (count > 1) {
      recurrence.targets.push_back(
          {start + count / 2, blocks(state_at + states, state_at + 2 * states)});
    }
    recurrence.targets.push_back({start + count, recurrence.source});
    return {start, count, blocks(0, kSpans), Window{passed * kWidth, blocks(window_at, state_at)},
            recurrence};
  }

 private:
  static constexpr int kSpans = divide_up(kTokens, kWidth);
  static constexpr std::byte kNan{0xff};

  const CacheLayout layout_;
  const bool half_;
  std::vector<std::byte> cache_;
};

// Every logprob after every token. A second sequence keeps the first one company.
std::vector<float> logprobs(const Kernels& kernels, Format format, int threads, int chunk) {
  const RandomModel random(kernels, format);
  TwoSequences sequences(random.model, format == Format::kInt8 || has_blocks(format));
  Pool pool(threads);
  Decoder decoder(random.model, sequences.memory(), kernels, pool);
  std::vector<int> labels(kVocabulary);
  std::iota(labels.begin(), labels.end(), 0);
  std::vector<float> result;
  for (int start = 0, turn = 0; start < kTokens; start += chunk, ++turn) {
    const int count = std::min(chunk, kTokens - start);
    Step step;
    step.rows = {sequences.row(0, start, count), sequences.row(1, turn, 1)};
    for (int i = 0; i < count; ++i) {
      step.tokens.push_back((start + i) * 37 % kVocabulary);
      Draw draw;
      draw.temperature = 1, draw.top_p = 0.5f, draw.top_k = 20, draw.repetition_penalty = 1.1f;
      draw.answer = step.tokens;
      step.readouts.push_back({i, start + i + 1, draw, std::nullopt, 3, labels});
    }
    step.tokens.push_back(turn % kVocabulary);
    for (const Reading& reading : decoder.run(step)) {
      result.insert(result.end(), reading.labels.begin(), reading.labels.end());
    }
  }
  return result;
}

void check_format(const std::vector<const Kernels*>& all, Format format, float tolerance) {
  const std::vector<float> portable = logprobs(kPortable, format, 1, kTokens);
  const std::vector<float> fused = logprobs(*all[0], format, 1, kTokens);
  for (const Kernels* kernels : all) {
    const char* name = kernels->name;
    const std::vector<float> whole = logprobs(*kernels, format, 1, kTokens);
    expect(RandomModel(*kernels, format).packed == RandomModel(kPortable, format).packed, name,
           "packs other bytes than the portable path");
    expect(std::equal(whole.begin(), whole.end(), portable.begin(),
                      [&](float a, float b) { return std::fabs(a - b) <= tolerance; }),
           name, "strays from the portable path");
    expect(kernels == &kPortable || whole == fused, name, "differs from the other vector paths");
    expect(logprobs(*kernels, format, 3, 23) == whole, name, "depends on chunks or threads");
    expect(logprobs(*kernels, format, 8, 1) == whole, name, "decodes unlike it prefills");
  }
}

// The vectors of four texts, in steps of `together` texts.
std::vector<float> vectors(const Kernels& kernels, Format format, int threads, size_t together) {
  const std::vector<Text> texts{{37, 3, 20}, {1}, {16}, {7, 6, 0}};
  RandomModel random(kernels, format);
  Pool pool(threads);
  std::vector<float> result;
  for (const Pooling::Mode mode : {Pooling::Mode::kMean, Pooling::Mode::kLast}) {
    Encoder encoder(random.encoder(mode), kernels, pool);
    TextStep step;
    for (const Text& text : texts) {
      step.texts.push_back(text);
      for (int i = 0; i < text.count; ++i)
        step.tokens.push_back((text.count + i * 13) % kVocabulary);
      if (step.texts.size() < together) continue;
      const std::vector<float> values = encoder.pool(std::exchange(step, {})).values;
      result.insert(result.end(), values.begin(), values.end());
    }
  }
  return result;
}

void check_encoder(const std::vector<const Kernels*>& all, Format format, float tolerance) {
  const std::vector<float> portable = vectors(kPortable, format, 1, 4);
  const std::vector<float> fused = vectors(*all[0], format, 1, 4);
  expect(portable.size() == 2 * 4 * 37, "portable", "gives too few vectors");
  for (const Kernels* kernels : all) {
    const char* name = kernels->name;
    const std::vector<float> alone = vectors(*kernels, format, 3, 1);
    expect(std::equal(alone.begin(), alone.end(), portable.begin(), portable.end(),
                      [&](float a, float b) { return std::fabs(a - b) <= tolerance; }),
           name, "has vectors that stray from the portable path's");
    expect(alone == (kernels == &kPortable ? portable : fused), name,
           "has vectors that depend on the batch, the threads or the instruction set");
  }
}

void check_exact_gelu(const Kernels& kernels) {
  std::vector<float> inputs{-1e30f, 1e30f};
  for (int i = 2; i < 256 * kWidth; ++i) inputs.push_back(i / 256.0f - 8);
  std::vector<float> values = inputs;
  kernels.activate({Activation::kExactGelu}, values.size(), values.data());
  const auto is_near = [](double x, double value) {
    return std::fabs(value - x * std::erfc(-x / std::sqrt(2.0)) / 2) < 1.5e-6;
  };
  expect(std::equal(inputs.begin(), inputs.end(), values.begin(), is_near), kernels.name,
         "strays from GELU");
}

// Random bytes hold every code. The activations are whole numbers, which their scales leave exact.
void check_ggml_type(const std::vector<const Kernels*>& all, Format format) {
  constexpr int kRows = 101;
  const int columns = ggml_row_bytes(format, 352) ? 352 : 512, inputs = round_up(columns, kGroup);
  const size_t row_bytes = ggml_row_bytes(format, columns), stride = operand_bytes(format, inputs);
  std::mt19937 random(1);
  std::vector<uint8_t> stored(kWidth * row_bytes);
  std::vector<std::byte> panel(panel_bytes(format, inputs)), operands(kRows * stride);
  for (size_t at = 0; at < stored.size(); at += row_bytes) {
    do std::generate_n(&stored[at], row_bytes, [&] { return random(); });
    while (!pack_ggml(format, &stored[at], 1, columns, panel.data()));
  }
  pack_ggml(format, stored.data(), kWidth, columns, panel.data());
  const Matrix matrix{format, inputs, 1, panel.data()};
  std::vector<float> rows(kRows * inputs), weights(kWidth * inputs), fused;
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = i % kBlock ? int(random() % 111) - 55 : 127;
  for (int output = 0; output < kWidth; ++output) {
    for (int first = 0; first < inputs; first += kSuperblock) {
      read_superblock(format, inputs, first, output, panel.data(),
                      &weights[output * inputs + first]);
    }
  }
  for (const Kernels* kernels : all) {
    for (int r = 0; r < kRows; ++r)
      kernels->prepare_operand(matrix, &rows[r * inputs], &operands[r * stride]);
    const auto product = [&](int count) {
      std::vector<float> sums(count * kWidth);
      kernels->multiply(
          {matrix, 0, 1, operands.data(), count, Epilogue::kStore, 1, sums.data(), kWidth});
      return sums;
    };
    const std::vector<float> whole = product(kRows);
    bool exact = true;
    for (int i = 0; i < kRows * kWidth; ++i) {
      double sum = 0, size = 0;
      for (int k = 0; k < inputs; ++k) {
        const double term =
            double{rows[i / kWidth * inputs + k]} * weights[i % kWidth * inputs + k];
        sum += term, size += std::fabs(term);
      }
      exact &= std::fabs(whole[i] - sum) <= 1e-5 * size;
    }
    expect(exact, kernels->name, "changes the values of a ggml type");
    if (fused.empty()) fused = whole;
    expect(kernels == &kPortable || whole == fused, kernels->name,
           "has other bits for a ggml type");
    for (int count = 1; count < 10; ++count) {
      const std::vector<float> few = product(count);
      expect(std::equal(few.begin(), few.end(), whole.begin()), kernels->name,
             "has bits for a ggml type that depend on the batch");
    }
  }
}

// How far one query's attention over a 16-bit cache is from the exact result, as a share of the
// largest value. fill(position, index) gives the keys and values, and at position -1 the query.
template <class Fill>
double attention_error(const Kernels& kernels, Fill fill) {
  constexpr int kDim = 64, kPositions = 300, kBlocks = divide_up(kPositions, kWidth);
  constexpr size_t kBlockBytes = 2 * kWidth * kDim * sizeof(int16_t);
  std::vector<std::byte> memory(kBlocks * kBlockBytes, std::byte{0xff});
  const CacheHead cache{memory.data(), kBlockBytes, true, kDim, kDim};
  std::vector<int> blocks(kBlocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::vector<float> query(kDim), key(kDim), value(kDim);
  for (int i = 0; i < kDim; ++i) query[i] = fill(-1, i).first;
  std::vector<double> exact(kDim);
  double total = 0, largest = 0, error = 0;
  for (int position = 0; position < kPositions; ++position) {
    for (int i = 0; i < kDim; ++i) std::tie(key[i], value[i]) = fill(position, i);
    kernels.store_kv(cache, position / kWidth, position % kWidth, key.data(), value.data());
    const double weight = std::exp(std::inner_product(key.begin(), key.end(), query.begin(), 0.0));
    total += weight;
    for (int i = 0; i < kDim; ++i) {
      exact[i] += weight * value[i];
      largest = std::max<double>(largest, std::fabs(value[i]));
    }
  }
  std::vector<float> partial(partial_floats(kDim)), scratch(attention_scratch_floats(1, kDim));
  const Attention work{
      cache, {blocks.data(), 0, 1},           kNoWindow,      query.data(),   kPositions - 1, 1, 1,
      0,     divide_up(kPositions, kSegment), partial.data(), scratch.data(), &work};
  kernels.attend(work);
  kernels.merge_partials(partial.data(), 1, 0, kDim, value.data());
  for (int i = 0; i < kDim; ++i) error += std::fabs(value[i] - exact[i] / total) / kDim;
  return error / largest;
}

void check_integer_attention(const Kernels& kernels) {
  const auto check = [&](const char* fault, auto fill) {
    // At worst, equal weights of 2,828 and equal values of 4,720 each round half a step one way.
    expect(attention_error(kernels, fill) < 3e-4, kernels.name, fault);
  };
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const float size : {1e-4f, 1.0f, 1e6f}) {
    check("attends to random keys wrongly", [&](int position, int) {
      const float key = normal(random) * (position < 0 ? 0.25f / size : size);
      return std::pair{key, normal(random) * size};
    });
  }
  // Keys along the query, and equal weights on equal values, give the largest sums that can be.
  check("overflows a sum of weighted values", [](int, int) { return std::pair{0.25f, -2.0f}; });
  for (const int spread : {1, 2, 64}) {
    check("overflows a score", [&](int position, int i) {
      const float key = (position % 2 ? 1 : 0.9f) * (1 + position / 1000.0f) / std::sqrt(spread);
      return std::pair{i < spread ? key : 0, position % 2 ? 1.0f : -1.0f};
    });
  }
  check("fails on zeros", [](int position, int) { return std::pair{0.0f, float(position % 2)}; });
}

// Integers against floats. fill(part, token) gives a query's, a key's or a value's next number.
template <class Fill>
void check_text_attention(const Kernels& kernels, const char* fault, int tokens, Fill fill) {
  for (const int head_dim : {7, 32}) {
    std::vector<float> parts[3], outputs[2];
    for (int part = 0; part < 3; ++part) {
      for (int i = 0; i < tokens * head_dim; ++i) parts[part].push_back(fill(part, i / head_dim));
    }
    const size_t stride = head_dim;
    const int queries = std::min(tokens, 19);
    for (const bool in_integers : {false, true}) {
      std::vector<float> scratch(text_attention_scratch_floats(tokens, head_dim), NAN);
      outputs[in_integers].resize(queries * stride);
      kernels.attend_within_text({parts[0].data(), parts[1].data(), parts[2].data(), stride, tokens,
                                  head_dim, 0, queries, 0.2f, in_integers,
                                  outputs[in_integers].data(), stride, scratch.data()});
    }
    expect(std::equal(outputs[0].begin(), outputs[0].end(), outputs[1].begin(),
                      [](float a, float b) { return std::fabs(a - b) < 3e-3f; }),
           kernels.name, fault);
  }
}

void check_text_attention(const Kernels& kernels) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  for (const int tokens : {1, 2, 45}) {
    check_text_attention(kernels, "attends within a text wrongly", tokens,
                         [&](int, int) { return normal(random); });
  }
  check_text_attention(kernels, "overflows a text's weighted values", 601,
                       [](int, int) { return -1.0f; });
  check_text_attention(kernels, "overflows a text's scores", 20,
                       [](int part, int token) { return part && token % 2 ? -2.0f : 2.0f; });
  check_text_attention(kernels, "fails on a text of zeros", 3, [](int, int) { return 0.0f; });
}

// A row has more groups than are rounded together.
void check_remainder(const Kernels& kernels) {
  constexpr int kGroups = 13;
  const Matrix matrix{Format::kInt8, kGroups * kGroup, 0, nullptr};
  std::vector<float> row(matrix.inputs), rotated(matrix.inputs);
  for (int i = 0; i < matrix.inputs; ++i) row[i] = std::sin(float(i) * i);
  for (int i = 0; i < matrix.inputs; ++i) {
    for (int j = 0; j < kGroup; ++j) {
      const float sign = __builtin_parity(i % kGroup & j) ? -1 : 1;
      rotated[i] += sign * row[i - i % kGroup + j] / kGroup;
    }
  }
  QuantizedGroup first[kGroups], second[kGroups];
  kernels.prepare_operand(matrix, row.data(), reinterpret_cast<std::byte*>(first));
  kernels.prepare_remainder(matrix, row.data(), reinterpret_cast<std::byte*>(second));
  float error = 0;
  for (int i = 0; i < matrix.inputs; ++i) {
    const QuantizedGroup &a = first[i / kGroup], &b = second[i / kGroup];
    const float sum = a.values[i % kGroup] * a.scale + b.values[i % kGroup] * b.scale;
    error = std::max(error, std::fabs(sum - rotated[i]));
  }
  expect(error < 3e-5f, kernels.name, "has a remainder that does not make up for the rounding");
}

// Plain writes, so that ThreadSanitizer sees any task that overlaps another job.
void check_pool() {
  Pool pool(4);
  std::vector<int> runs(40), expected(40);
  for (int job = 0; job < 3000; ++job) {
    const int tasks = job * 7 % 41;
    pool.run(tasks, [&](int task, int) { ++runs[task]; });
    for (int task = 0; task < tasks; ++task) ++expected[task];
    if (job % 100 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));  // they sleep too
  }
  expect(runs == expected, "pool", "did not run each task exactly once");
}

}  // namespace

int main() {
  std::vector<const Kernels*> all;
  for (auto* kernels = supported_kernels(); *kernels; ++kernels) all.push_back(*kernels);
#ifdef PACELINE_SIMDE
  for (const Kernels* emulated : {&kAvxVnni, &kAvx512Vnni}) {
    if (!std::count(all.begin(), all.end(), emulated)) all.push_back(emulated);
  }
#endif
  check_pool();
  for (const Kernels* kernels : all) check_integer_attention(*kernels);
  for (const Kernels* kernels : all) check_exact_gelu(*kernels);
  for (const Kernels* kernels : all) check_text_attention(*kernels);
  for (const Kernels* kernels : all) check_remainder(*kernels);
  check_encoder(all, Format::kFloat32, 1e-5f);
  check_encoder(all, Format::kInt8, 0.02f);
  check_format(all, Format::kFloat32, 1e-4f);
  check_format(all, Format::kBfloat16, 1e-4f);
  check_format(all, Format::kInt8, 0.05f);  // a last bit can tip a rounding to 8 bits
  check_format(all, Format::kInt5, 0.05f);
  for (int format = int(Format::kQ4_0); format <= int(Format::kMXFP4); ++format) {
    check_ggml_type(all, Format(format));
  }
  for (const Kernels* kernels : all) std::printf("%s ", kernels->name);
  std::puts(failures ? "FAILED" : "ok");
  return failures != 0;
}
