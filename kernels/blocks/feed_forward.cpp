#include "feed_forward.h"

#include <cmath>

namespace paceline {
namespace {

constexpr int kRoutedAtOnce = 512;  // tokens; bounds the memory for their experts' rows

}  // namespace

void FeedForward::run(const FeedForwardBlock& block, const Input& input, const Residual& residual) {
  std::visit([&](const auto& kind) { add(kind, input, residual); }, block);
}

void FeedForward::add(const Mlp& mlp, const Input& input, const Residual& residual) {
  work_.prepare_operand(mlp.gate_up, input);
  multiply_mlp(mlp, input.tokens, {Epilogue::kAdd, residual.rows, residual.scale});
}

// Experts write their outputs apart, and each token then adds up its own, best first. If they added
// to the token themselves, the order of that sum would depend on the threads.
void FeedForward::add(const Experts& block, const Input& input, const Residual& residual) {
  const Mlp& any_expert = block.experts.front();
  const int hidden = work_.hidden_size, stride = odd_stride(any_expert.down.matrix.panels);
  for (int first = 0; first < input.tokens; first += kRoutedAtOnce) {
    const int count = std::min(kRoutedAtOnce, input.tokens - first);
    const int rows = count * block.experts_per_token;
    if (block.shared) {
      shared_outputs_.reserve(count, stride);
      work_.prepare_operand(block.shared->gate_up, count, hidden, [&](int token, int thread) {
        return work_.normalized(input.hidden[first + token], input.norm, thread);
      });
      multiply_mlp(*block.shared, count, {Epilogue::kStore, shared_outputs_});
    }
    inner_.reserve(rows, odd_stride(any_expert.down.matrix.inputs / kWidth));
    expert_outputs_.reserve(rows, stride);
    route(block, input, first, count);
    multiply_experts(block, &Mlp::gate_up, {Epilogue::kGate, inner_, 1, any_expert.activation});
    prepare_down_operands(block, count);
    multiply_experts(block, &Mlp::down, {Epilogue::kStore, expert_outputs_});
    work_.for_each_row(count, [&](int token, int) {
      const auto add_output = [&](const float* output, float weight) {
        work_.kernels.add_scaled(output, hidden, weight * residual.scale,
                                 residual.rows[first + token]);
      };
      for (int rank = 0; rank < block.experts_per_token; ++rank) {
        const Routing::Choice& choice = routing_.choice(token, rank);
        add_output(expert_outputs_[choice.row], choice.weight);
      }
      if (block.shared) {
        const float gate = router_logits_[token][round_up(block.experts.size(), kWidth)];
        add_output(shared_outputs_[token], 1 / (1 + std::exp(-gate)));
      }
    });
    work_.add_elapsed(work_.timings.rest);
  }
}

// `residual` may be the hidden state itself, so both have read it before either adds to it.
void FeedForward::add(const MlpAndExperts& block, const Input& input, const Residual& residual) {
  const int tokens = input.tokens;
  add(block.mlp, input, work_.cleared(of_mlp_, tokens));
  add(block.experts, {input.hidden, tokens, block.experts_norm},
      work_.cleared(of_experts_, tokens));
  work_.add_normalized(of_mlp_, tokens, block.mlp_output_norm, residual);
  work_.add_normalized(of_experts_, tokens, block.experts_output_norm, residual);
}

// The operands must be ready.
void FeedForward::multiply_mlp(const Mlp& mlp, int rows, const Output& output) {
  inner_.reserve(rows, mlp.down.matrix.inputs);
  work_.multiply(mlp.gate_up, rows, {Epilogue::kGate, inner_, 1, mlp.activation});
  work_.prepare_operand(mlp.down, rows, mlp.intermediate_size,
                        [&](int row, int) { return inner_[row]; });
  work_.multiply(mlp.down, rows, output);
}

// Picks the tokens' experts, and leaves each token's operand in its row for each of them.
void FeedForward::route(const Experts& block, const Input& input, int first_token, int tokens) {
  const Norm& router_norm = block.router_norm ? *block.router_norm : input.norm;
  router_logits_.reserve(tokens, block.router.matrix.panels * kWidth);
  work_.prepare_operand(block.router, tokens, work_.hidden_size, [&](int token, int thread) {
    return work_.normalized(input.hidden[first_token + token], router_norm, thread);
  });
  work_.multiply(block.router, tokens, {Epilogue::kStore, router_logits_, block.router_scale});
  routing_.begin(block, tokens);
  work_.for_each_row(tokens,
                     [&](int token, int) { routing_.choose(token, router_logits_[token]); });
  routing_.group_by_expert();

  const Matrix& gate_up = block.experts.front().gate_up.matrix;
  Rows<std::byte>& operands = work_.operands;
  operands.reserve(tokens * block.experts_per_token, operand_bytes(gate_up.format, gate_up.inputs));
  work_.for_each_row(tokens, [&](int token, int thread) {
    std::byte* operand = operands[routing_.choice(token, 0).row];
    const float* values = work_.normalized(input.hidden[first_token + token], input.norm, thread);
    work_.kernels.prepare_operand(gate_up, values, operand);
    for (int rank = 1; rank < block.experts_per_token; ++rank) {
      std::copy_n(operand, operands.stride(), operands[routing_.choice(token, rank).row]);
    }
  });
  work_.add_elapsed(work_.timings.rest);
}

void FeedForward::multiply_experts(const Experts& block, Linear Mlp::* linear,
                                   const Output& output) {
  groups_.clear();
  for (size_t expert = 0; expert < block.experts.size(); ++expert) {
    if (const int rows = routing_.rows(expert)) {
      groups_.push_back({&(block.experts[expert].*linear), routing_.first_row(expert), rows});
    }
  }
  work_.multiply(groups_, output);
}

// Each expert may scale its inputs in its own way.
void FeedForward::prepare_down_operands(const Experts& block, int tokens) {
  const int per_token = block.experts_per_token, size = block.experts.front().intermediate_size;
  const Matrix& any = block.experts.front().down.matrix;
  work_.operands.reserve(tokens * per_token, operand_bytes(any.format, any.inputs));
  work_.for_each_row(tokens * per_token, [&](int i, int) {
    const Routing::Choice& choice = routing_.choice(i / per_token, i % per_token);
    float* values = inner_[choice.row];
    std::fill(values + size, values + any.inputs, 0.0f);
    work_.kernels.prepare_operand(block.experts[choice.expert].down.matrix, values,
                                  work_.operands[choice.row]);
  });
  work_.add_elapsed(work_.timings.rest);
}

}  // namespace paceline
