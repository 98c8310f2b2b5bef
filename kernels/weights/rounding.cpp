#include "rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "hadamard.h"
#include "superblock.h"

namespace paceline {
namespace {

// Four outputs side by side. Every CPU has vectors this wide.
using Four = float __attribute__((vector_size(16)));
constexpr int kFours = kWidth / 4;
using Column = Four[kFours];  // one input's weights in a panel

// The search puts a block's largest weight this many steps past the last code.
constexpr float kOvershoots[] = {-1.2f, -0.9f, -0.6f, -0.35f, -0.1f, 0.15f, 0.4f, 0.7f, 1.0f};
// A superblock's unit is fixed first, so it leaves space for what the feedback may add.
constexpr float kLargestPlannedScale = 90;

Four nearest(Four values, float lowest, float highest) {
  values = values > lowest ? values : Four{} + lowest;
  values = values < highest ? values : Four{} + highest;
  return (values + 12582912.0f) - 12582912.0f;  // 1.5 * 2^23 leaves no bits for a fraction
}

Four inverse_of(Four scales) { return 1 / (scales == 0 ? Four{} + INFINITY : scales); }

// The weights of the largest size, with their signs.
Four peaks_of(const Column* weights, int count, int four) {
  Four lowest{}, highest{};
  for (int i = 0; i < count; ++i) {
    lowest = weights[i][four] < lowest ? weights[i][four] : lowest;
    highest = weights[i][four] > highest ? weights[i][four] : highest;
  }
  return -lowest > highest ? lowest : highest;
}

float* floats_in(Column* columns) { return reinterpret_cast<float*>(columns); }

Half half_above(float value) {
  if (!(value < 65504)) return {0x7bff};
  if (value < 0x1p-14f) return {uint16_t(value * 0x1p24f + 1)};
  int exponent;
  const float fraction = std::frexp(value, &exponent);
  return {uint16_t(((exponent + 13) << 10) + int(std::ceil(fraction * 2048)))};
}

class PanelRounder {
 public:
  PanelRounder(Format format, int inputs, const Feedback* feedback, std::byte* panel)
      : format_(format),
        zero_(layout_of(format).zero),
        inputs_(inputs),
        feedback_(feedback),
        panel_(panel),
        state_(feedback ? feedback->state_floats() : 0) {}

  // `weights` are those of the superblock that begins at input `first`. They become their errors.
  void round_superblock(int first, Column* weights) {
    const int count = std::min(kSuperblock, inputs_ - first);
    Superblock out[kWidth] = {};
    Column units = {};
    for (int four = 0; four < kFours; ++four) {
      const Four least = peaks_of(weights, count, four) / (zero_ * kLargestPlannedScale);
      for (int lane = 0; lane < 4; ++lane) {
        units[four][lane] =
            to_float(out[4 * four + lane].halves[0] = half_above(std::fabs(least[lane])));
      }
    }
    for (int at = 0; at < count; at += kBlock) {
      const int block = (first + at) / kBlock;
      Column targets[kBlock];
      std::memcpy(targets, weights + at, sizeof targets);
      if (feedback_) feedback_->adjust(block, state_.data(), floats_in(targets));
      for (int four = 0; four < kFours; ++four) {
        const Four multiples = best_multiples(targets, four, units[four]);
        const Four scales = multiples * units[four], inverses = inverse_of(scales);
        Superblock* outs = out + 4 * four;
        for (int lane = 0; lane < 4; ++lane)
          outs[lane].bytes[at / kBlock] = int8_t(multiples[lane]);
        for (int i = 0; i < kBlock; ++i) {
          const Four codes = codes_of(targets[i][four] * inverses);
          weights[at + i][four] = codes * scales - weights[at + i][four];
          for (int lane = 0; lane < 4; ++lane) outs[lane].codes[at + i] = int(codes[lane] + zero_);
        }
      }
      if (feedback_) feedback_->add_errors(block, floats_in(weights + at), state_.data());
    }
    for (int o = 0; o < kWidth; ++o) store_superblock(out[o], format_, inputs_, first, o, panel_);
  }

 private:
  Four codes_of(Four steps) const { return nearest(steps, -zero_, zero_ - 1); }

  // A block's scales, in units. There is one more code below zero than above it, so a scale's sign
  // turns the peak to that side.
  Four best_multiples(const Column* block, int four, Four units) const {
    const Four peaks = peaks_of(block, kBlock, four);
    Four best{}, least = Four{} + INFINITY;
    for (const float overshoot : kOvershoots) {
      const Four multiples = nearest(-peaks / ((zero_ + overshoot) * units), -127, 127);
      const Four scales = multiples * units, inverses = inverse_of(scales);
      Four squares{};
      for (int i = 0; i < kBlock; ++i) {
        const Four errors = codes_of(block[i][four] * inverses) * scales - block[i][four];
        squares += errors * errors;
      }
      best = squares < least ? multiples : best;
      least = squares < least ? squares : least;
    }
    return best;
  }

  const Format format_;
  const float zero_;  // the code
  const int inputs_;
  const Feedback* feedback_;
  std::byte* panel_;
  std::vector<float> state_;
};

}  // namespace

bool can_round_to(Format format) { return format == Format::kInt4 || format == Format::kInt5; }

// All the panels do one superblock before the next, so that its gains stay in the CPU's cache.
void round_rows(Format format, const float* rows, int count, int columns, const float* input_scales,
                const Feedback* feedback, std::byte* panels) {
  const int inputs = round_up(columns, kGroup);
  std::vector<PanelRounder> rounders;
  for (int panel = 0; panel < divide_up(count, kWidth); ++panel) {
    rounders.emplace_back(format, inputs, feedback, panels + panel * panel_bytes(format, inputs));
  }
  for (int first = 0; first < inputs; first += kSuperblock) {
    const int present = std::min(kSuperblock, columns - first);
    for (int row = 0; row < count; row += kWidth) {
      alignas(kCacheLine) Column panel[kSuperblock] = {};
      float* weights = floats_in(panel);
      for (int o = 0; o < std::min(kWidth, count - row); ++o) {
        const float* from = rows + size_t{1} * (row + o) * columns + first;
        for (int i = 0; i < present; ++i) weights[i * kWidth + o] = from[i];
      }
      if (input_scales) {
        for (int i = 0; i < present; ++i) {
          const float factor = 1 / (kGroup * input_scales[first + i]);
          for (Four& four : panel[i]) four *= factor;
        }
        for (int i = 0; i < present; i += kGroup) hadamard<kWidth>(weights + i * kWidth);
      }
      rounders[row / kWidth].round_superblock(first, panel);
    }
  }
}

}  // namespace paceline
