#include "workspace.h"

#include "weights/input_samples.h"

namespace paceline {
namespace {

constexpr int kTasksPerThread = 8;  // so that there is work to steal from a slow thread
constexpr int kTaskBytes = 64 << 10;
constexpr int kMinTaskRows = 24;  // fewer rows do not pay for reading a panel again
constexpr int kOperandCacheBytes = 192 << 10;

}  // namespace

Workspace::Workspace(const Kernels& kernels, Pool& pool, int hidden_size)
    : kernels(kernels), hidden_size(hidden_size), pool(pool) {
  normalized_.reserve(pool.threads(), round_up(hidden_size, kGroup));
}

void Workspace::prepare_operand(const Linear& linear, const Input& input) {
  prepare_operand(linear, input.tokens, hidden_size, [&](int token, int thread) {
    return normalized(input.hidden[token], input.norm, thread);
  });
}

void Workspace::project(const Linear& linear, const Input& input, Rows<float>& outputs) {
  outputs.reserve(input.tokens, odd_stride(linear.matrix.panels));
  prepare_operand(linear, input);
  multiply(linear, input.tokens, {Epilogue::kStore, outputs});
}

float* Workspace::normalized(const float* hidden, const Norm& norm, int thread) {
  kernels.rms_norm(hidden, norm.weight.data(), hidden_size, norm.eps, normalized_[thread]);
  return normalized_[thread];
}

Residual Workspace::cleared(Rows<float>& branch, int tokens) const {
  branch.reserve(tokens, round_up(hidden_size, kWidth));
  std::fill(branch[0], branch[tokens], 0.0f);
  return {branch};
}

void Workspace::add_normalized(const Rows<float>& branch, int tokens, const Norm& norm,
                               const Residual& residual) {
  for_each_row(tokens, [&](int token, int thread) {
    kernels.add_scaled(normalized(branch[token], norm, thread), hidden_size, residual.scale,
                       residual.rows[token]);
  });
  add_elapsed(timings.rest);
}

void Workspace::multiply(const Linear& linear, int rows, const Output& output) {
  cuts_.assign({{{&linear, 0, rows}}});
  run_cuts(output);
}

void Workspace::multiply(const std::vector<RowGroup>& groups, const Output& output) {
  cuts_.clear();
  for (const RowGroup& group : groups) cuts_.push_back({group});
  run_cuts(output);
}

// All the groups are one job, so that no thread waits between one expert and the next.
//
// A task takes an even number of panels, so that a gate panel stays with its up panel. The rows are
// split as well if they would not stay in the CPU's cache from one panel to the next, or if there
// are too few panels to keep every thread busy.
void Workspace::run_cuts(const Output& output) {
  const int wanted = divide_up(kTasksPerThread * pool.threads(), cuts_.size());
  int tasks = 0;
  for (Cut& cut : cuts_) {
    const Matrix& matrix = cut.group.linear->matrix;
    const int rows = cut.group.rows;
    if (matrix.samples) {
      matrix.samples->record(reinterpret_cast<QuantizedBlock*>(operands[cut.group.first_row]),
                             rows);
    }
    const int fitting = kTaskBytes / panel_bytes(matrix.format, matrix.inputs);
    cut.task_panels = round_up(std::max(1, std::min(fitting, matrix.panels / wanted)), 2);
    const int runs = divide_up(matrix.panels, cut.task_panels);
    const int pieces =
        std::max<int>(divide_up(wanted, runs), rows * operands.stride() / kOperandCacheBytes + 1);
    cut.task_rows = round_up(divide_up(rows, pieces), kMinTaskRows);
    cut.first_task = tasks;
    tasks += runs * divide_up(rows, cut.task_rows);
  }

  pool.run(tasks, [&](int task, int) {
    const auto has_begun = [&](const Cut& cut) { return cut.first_task <= task; };
    const Cut& cut = *(std::partition_point(cuts_.begin(), cuts_.end(), has_begun) - 1);
    const auto& [matrix, bias] = *cut.group.linear;
    const int runs = divide_up(matrix.panels, cut.task_panels), own = task - cut.first_task;
    const int skipped = own / runs * cut.task_rows, row = cut.group.first_row + skipped;
    const int panel = own % runs * cut.task_panels;
    kernels.multiply({matrix, panel, std::min(panel + cut.task_panels, matrix.panels),
                      operands[row], std::min(cut.task_rows, cut.group.rows - skipped),
                      output.epilogue, output.scale, output.rows[row], output.rows.stride(),
                      bias.empty() ? nullptr : bias.data(), output.activation});
  });
  add_elapsed(timings.matmul);
}

void Workspace::add_elapsed(double& seconds) {
  const auto now = std::chrono::steady_clock::now();
  seconds += std::chrono::duration<double>(now - timed_until_).count();
  timed_until_ = now;
}

}  // namespace paceline
