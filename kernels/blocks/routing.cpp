#include "routing.h"

#include <algorithm>
#include <cmath>

namespace paceline {

void Routing::begin(const Experts& block, int tokens) {
  experts_ = block.experts.size();
  per_token_ = block.experts_per_token;
  block_ = &block;
  choices_.resize(tokens * per_token_);
}

void Routing::choose(int token, float* logits) {
  Choice* choices = &choices_[token * per_token_];
  const float highest = *std::max_element(logits, logits + experts_);
  float total = 0;
  for (int rank = 0; rank < per_token_; ++rank) {
    float* best = std::max_element(logits, logits + experts_);  // of equals, the first
    choices[rank] = {int(best - logits), std::exp(*best - highest), 0};
    total += choices[rank].weight;
    *best = -INFINITY;
  }
  if (!block_->renormalize) {  // the softmax is then over the experts that were passed over too
    for (int expert = 0; expert < experts_; ++expert) total += std::exp(logits[expert] - highest);
  }
  const std::vector<float>& scales = block_->expert_scales;
  for (int rank = 0; rank < per_token_; ++rank) {
    choices[rank].weight /= total;
    if (!scales.empty()) choices[rank].weight *= scales[choices[rank].expert];
  }
}

// A counting sort.
void Routing::group_by_expert() {
  rows_.assign(experts_, 0);
  for (Choice& choice : choices_) choice.row = rows_[choice.expert]++;
  first_rows_.assign(experts_, 0);
  for (int expert = 1; expert < experts_; ++expert) {
    first_rows_[expert] = first_rows_[expert - 1] + rows_[expert - 1];
  }
  for (Choice& choice : choices_) choice.row += first_rows_[choice.expert];
}

}  // namespace paceline
