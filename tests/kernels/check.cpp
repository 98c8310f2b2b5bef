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

namespace paceline {
extern const Kernels kAvx512Vnni, kAvxVnni, kPortable;
}
using namespace paceline;

namespace {

// No size is a multiple of a tile.
constexpr int kHidden = 70, kVocabulary = 101, kTokens = 150, kBlocks = 20;
const std::vector<HeadShape> kHeads{{6, 2, 18}, {3, 3, 34}, {6, 2, 18}};

int failures = 0;

void expect(bool holds, const char* name, const char* what) {
  if (holds) return;
  std::printf("FAILED %s: %s\n", name, what);
  ++failures;
}

class RandomModel {
 public:
  RandomModel(const Kernels& kernels, Format format) : kernels_(kernels), format_(format) {
    table_ = values(kVocabulary * kHidden, 1);
    const Embedding embedding{Embedding::Type::kFloat32,
                              reinterpret_cast<std::byte*>(table_.data()),
                              sizeof(float) * kVocabulary * kHidden};
    const Rope whole{{1, .5, .2, .1, .05, .02, .01, .005, .002}}, partial{{.7, .3, .1}, 1.2f};
    // No two layers are alike, so whatever one leaves behind for the next shows.
    const std::vector<Layer> layers{
        {norm(kHidden), attention(kHeads[0], whole), norm(kHidden), experts(19, 3, false), 1},
        {norm(kHidden), attention(kHeads[1], {}), norm(kHidden), mlp(150), 0.5f},
        {norm(kHidden), attention(kHeads[2], partial), norm(kHidden), experts(5, 2, true), 0.7f}};
    model = {
        kHidden, kVocabulary, embedding, 1.5f, layers, norm(kHidden), matrix(kVocabulary, kHidden),
        0.8f};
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

  SelfAttention attention(HeadShape shape, const Rope& rope) {
    const int queries = shape.heads * shape.head_dim;
    const int projected =
        round_up(queries, kWidth) + 2 * round_up(shape.kv_heads * shape.head_dim, kWidth);
    return {shape,
            0.2f,
            rope,
            matrix(projected, kHidden),
            values(projected, 0.1f),
            norm(shape.head_dim),
            norm(shape.head_dim),
            matrix(kHidden, queries)};
  }

  Mlp mlp(int size) {
    return {size, matrix(2 * round_up(size, kWidth), kHidden), matrix(kHidden, size)};
  }

  Experts experts(int count, int per_token, bool renormalize) {
    Experts block{matrix(count, kHidden), {}, per_token, renormalize};
    for (int expert = 0; expert < count; ++expert) block.experts.push_back(mlp(21));
    return block;
  }

  Matrix matrix(int outputs, int inputs) {
    const int padded = round_up(inputs, kGroup), panels = divide_up(outputs, kWidth);
    const size_t bytes = panel_bytes(format_, padded);
    std::vector<float> rows(panels * kWidth * padded);
    for (int row = 0; row < outputs; ++row) {
      std::copy_n(values(inputs, 0.2f).begin(), inputs, &rows[row * padded]);
    }
    std::byte* data = packed.emplace_back(panels * bytes).data();
    for (int panel = 0; panel < panels; ++panel) {
      kernels_.pack(format_, &rows[panel * kWidth * padded], padded, data + panel * bytes);
    }
    return {format_, padded, panels, data};
  }

  const Kernels& kernels_;
  const Format format_;
  std::mt19937 random_{1};
  std::vector<float> table_;
};

// Every logprob after every token. A second sequence keeps the first one company.
std::vector<float> logprobs(const Kernels& kernels, Format format, int threads, int chunk) {
  const RandomModel random(kernels, format);
  const bool half = format == Format::kInt8;
  const size_t bytes = kBlocks * cache_block_bytes(kHeads, half);
  std::vector<std::byte> cache(bytes, std::byte{0xff});  // NaN, should a stale slot be used
  Decoder decoder(random.model, {cache.data(), bytes, half}, kernels, threads);
  std::vector<int> labels(kVocabulary);
  std::iota(labels.begin(), labels.end(), 0);
  std::vector<float> result;
  for (int start = 0, turn = 0; start < kTokens; start += chunk, ++turn) {
    const int count = std::min(chunk, kTokens - start);
    Step step;
    step.rows = {{start, count, {19, 3, 5, 7, 9, 11, 13, 15, 17, 1}},
                 {turn, 1, {0, 2, 4, 6, 8, 10, 12, 14, 16, 18}}};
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
  check_format(all, Format::kFloat32, 1e-4f);
  check_format(all, Format::kBfloat16, 1e-4f);
  check_format(all, Format::kInt8, 0.05f);  // a last bit can tip a rounding to 8 bits
  for (const Kernels* kernels : all) std::printf("%s ", kernels->name);
  std::puts(failures ? "FAILED" : "ok");
  return failures != 0;
}
