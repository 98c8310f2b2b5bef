// Picks each token's experts, and groups a step's rows by expert.
#pragma once

#include "../model.h"

namespace paceline {

// A token has a row for each of its experts. An expert's rows are adjacent, so that its weights are
// read once for all of them, and not at all if it has none.
class Routing {
 public:
  struct Choice {
    int expert;
    float weight;
    int row;
  };

  void begin(const Experts& block, int tokens);

  // Overwrites the router's `logits`. Threads may choose for different tokens at once.
  void choose(int token, float* logits);

  // Gives every choice its row, once all tokens have chosen.
  void group_by_expert();

  // A token's choices, best first. That order depends on no other token, so sums may follow it.
  const Choice& choice(int token, int rank) const { return choices_[token * per_token_ + rank]; }
  int first_row(int expert) const { return first_rows_[expert]; }
  int rows(int expert) const { return rows_[expert]; }

 private:
  const Experts* block_ = nullptr;
  int experts_ = 0, per_token_ = 0;
  std::vector<Choice> choices_;         // [token][rank]
  std::vector<int> first_rows_, rows_;  // [expert]
};

}  // namespace paceline
