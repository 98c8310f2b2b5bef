#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace paceline {
namespace {

constexpr float kMinTemperature = 1e-5f;  // anything colder is greedy

// The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A number in [0, 1). It is a hash and has no state, so no batch or preemption can change it.
double random_fraction(const Draw& draw, uint64_t position, uint64_t attempt) {
  return (mix(mix(mix(mix(draw.seed) ^ draw.choice) ^ position) ^ attempt) >> 11) * 0x1p-53;
}

// Calls body(token, how often it occurs) once for each token.
template <class Body>
void for_each_distinct(std::vector<int> tokens, Body body) {
  std::sort(tokens.begin(), tokens.end());
  for (auto first = tokens.begin(); first != tokens.end();) {
    const auto end = std::upper_bound(first, tokens.end(), *first);
    body(*first, end - first);
    first = end;
  }
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kWidth)),
      chunk_sums_(divide_up(vocab_size, kSumChunk)) {
  weights_.reserve(padded_size_);
}

void Sampler::check(const Readout& readout, int vocab_size) {
  const auto check_token = [&](int token) {
    require(token >= 0 && token < vocab_size, "a readout names a token outside the vocabulary");
  };
  const Draw& draw = readout.draw;
  for (const auto* tokens : {&draw.prompt, &draw.answer, &readout.labels}) {
    std::for_each(tokens->begin(), tokens->end(), check_token);
  }
  for (const auto& entry : draw.logit_bias) check_token(entry.first);
  check_token(readout.given.value_or(0));
  require(draw.allowed.empty() || draw.allowed.size() * 8 >= size_t(vocab_size),
          "a mask must have a bit for every token");
  require(draw.top_k >= 0 && readout.top.value_or(0) >= 0, "a count of tokens is negative");
  require(draw.temperature >= 0 && draw.temperature <= FLT_MAX && draw.min_p <= 1,
          "temperature or min_p is out of range");
}

std::optional<Reading> Sampler::read(float* logits, const Readout& readout) {
  std::fill(logits + vocab_size_, logits + padded_size_, -INFINITY);
  Reading reading;
  if (readout.given) {
    reading.token = *readout.given;
  } else {
    const float* scores = process_logits(logits, readout.draw);
    const float highest = kernels_.maximum(scores, padded_size_);
    reading.token =
        std::isfinite(highest) ? sample(scores, highest, readout.draw, readout.position) : -1;
    if (reading.token < 0) return std::nullopt;
  }
  if (!readout.top) return reading;

  const float highest = kernels_.maximum(logits, padded_size_);
  kernels_.exponentiate(logits, padded_size_, highest, 1, weights_.data());
  const float log_total = std::log(weight_at_least(0));
  if (!std::isfinite(log_total)) return std::nullopt;
  const auto logprob = [&](int token) { return logits[token] - highest - log_total; };
  reading.logprob = logprob(reading.token);
  reading.top = top_k(logits, *readout.top);
  for (Entry& entry : reading.top) entry.second = logprob(entry.first);
  for (const int label : readout.labels) reading.labels.push_back(logprob(label));
  return reading;
}

// The logits after penalties, bias and mask. The model's own are kept for the logprobs.
const float* Sampler::process_logits(const float* logits, const Draw& draw) {
  if (draw.prompt.empty() && draw.answer.empty() && draw.logit_bias.empty() &&
      draw.allowed.empty()) {
    return logits;
  }
  float* scores = weights_.data();
  std::copy_n(logits, padded_size_, scores);
  if (draw.repetition_penalty != 1) {
    std::vector<int> seen = draw.prompt;
    seen.insert(seen.end(), draw.answer.begin(), draw.answer.end());
    for_each_distinct(std::move(seen), [&](int token, int) {
      const float score = scores[token], penalty = std::max(draw.repetition_penalty, FLT_MIN);
      scores[token] = std::clamp(score > 0 ? score / penalty : score * penalty, -1e30f, 1e30f);
    });
  }
  for_each_distinct(draw.answer, [&](int token, int times) {
    scores[token] -= draw.presence_penalty + times * draw.frequency_penalty;
  });
  for (const auto& [token, bias] : draw.logit_bias) scores[token] += bias;
  if (!draw.allowed.empty()) {
    for (int token = 0; token < vocab_size_; ++token) {
      if (!(draw.allowed[token / 8] >> token % 8 & 1)) scores[token] = -INFINITY;
    }
  }
  return scores;
}

// top_k, top_p and min_p apply in that order, and each only sets a floor under the weights.
int Sampler::sample(const float* scores, float highest, const Draw& draw, int position) {
  if (draw.temperature < kMinTemperature) {
    return std::find(scores, scores + vocab_size_, highest) - scores;
  }
  const float* weights = weights_.data();  // the likeliest token's is exactly 1
  kernels_.exponentiate(scores, padded_size_, highest, 1 / draw.temperature, weights_.data());
  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < vocab_size_) floor = top_k(weights, draw.top_k).back().second;
  const double nucleus = draw.top_p < 1 ? draw.top_p * weight_at_least(floor) : 0;
  floor = std::max(floor, draw.min_p);

  // top_p by rejection sampling. A token is in the nucleus if the heavier ones do not fill it. If
  // the sampled one is not, no lighter one is either, so the next try is among the heavier ones.
  // With top_p 0.9, nine first tries in ten are accepted.
  for (int attempt = 0;; ++attempt) {
    const int token = pick_by_weight(floor, random_fraction(draw, position, attempt));
    if (token < 0 || !(draw.top_p < 1)) return token;
    floor = std::nextafter(weights[token], INFINITY);
    const double heavier = weight_at_least(floor);
    if (heavier == 0 || heavier < nucleus) return token;
  }
}

double Sampler::weight_at_least(float floor) {
  return kernels_.sum_at_least(weights_.data(), padded_size_, floor, chunk_sums_.data());
}

// The token that lies `fraction` of the way through the weights that reach `floor`; -1 if none do.
int Sampler::pick_by_weight(float floor, double fraction) {
  double ahead = fraction * weight_at_least(floor);
  if (!std::isfinite(ahead)) return -1;
  // If rounding carries the walk past the last chunk or token, that last one is taken.
  const auto walk = [&](const float* weights, int first, int end, float least) {
    int last = -1;
    for (int i = first; i < end; ++i) {
      if (weights[i] < least || weights[i] == 0) continue;
      if (last >= 0) {
        if (ahead < weights[last]) break;
        ahead -= weights[last];
      }
      last = i;
    }
    return last;
  };
  const int first = walk(chunk_sums_.data(), 0, chunk_sums_.size(), 0) * kSumChunk;
  if (first < 0) return -1;
  return walk(weights_.data(), first, std::min(first + kSumChunk, vocab_size_), floor);
}

// The largest values with their tokens, in order; a lower token wins a tie.
std::vector<Sampler::Entry> Sampler::top_k(const float* values, int count) const {
  const auto before = [](const Entry& a, const Entry& b) {
    return a.second > b.second || (a.second == b.second && a.first < b.first);
  };
  count = std::min(count, vocab_size_);
  std::vector<Entry> best;  // a heap, with the weakest on top
  if (count == 0) return best;
  for (int token = 0; token < count; ++token) best.emplace_back(token, values[token]);
  std::make_heap(best.begin(), best.end(), before);
  for (int token = count; token < vocab_size_; ++token) {
    if (!(values[token] > best.front().second)) continue;
    std::pop_heap(best.begin(), best.end(), before);
    best.back() = {token, values[token]};
    std::push_heap(best.begin(), best.end(), before);
  }
  std::sort_heap(best.begin(), best.end(), before);
  return best;
}

}  // namespace paceline
