// The blocks that work on each token alone: an MLP, routed experts, or both side by side.
#pragma once

#include "../workspace.h"
#include "routing.h"

namespace paceline {

class FeedForward {
 public:
  explicit FeedForward(Workspace& work) : work_(work) {}

  void run(const FeedForwardBlock& block, const Input& input, const Residual& residual);

 private:
  void add(const Mlp& mlp, const Input& input, const Residual& residual);
  void add(const Experts& block, const Input& input, const Residual& residual);
  void add(const MlpAndExperts& block, const Input& input, const Residual& residual);

  void multiply_mlp(const Mlp& mlp, int rows, const Output& output);
  void route(const Experts& block, const Input& input, int first_token, int tokens);
  void multiply_experts(const Experts& block, Linear Mlp::* linear, const Output& output);
  void prepare_down_operands(const Experts& block, int tokens);

  Workspace& work_;
  Routing routing_;
  std::vector<RowGroup> groups_;
  Rows<float> inner_, expert_outputs_;  // [token], or with experts [a token's choice]
  Rows<float> router_logits_, shared_outputs_, of_mlp_, of_experts_;  // [token]
};

}  // namespace paceline
