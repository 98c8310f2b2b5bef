// What every block works with: the kernels, the threads, and products with packed matrices.
#pragma once

#include <algorithm>
#include <chrono>

#include "buffer.h"
#include "model.h"
#include "pool.h"

namespace paceline {

// Seconds spent so far on each kind of work. Recurrent mixers count as attention.
struct Timings {
  double matmul = 0, attention = 0, rest = 0, sampling = 0;
};

// A block reads the hidden state of its tokens through a norm...
struct Input {
  const Rows<float>& hidden;
  int tokens;
  const Norm& norm;
};

// ...and adds its result, times `scale`, to these rows.
struct Residual {
  const Rows<float>& rows;
  float scale = 1;
};

// Where a product puts its sums, and how.
struct Output {
  Epilogue epilogue;
  const Rows<float>& rows;
  float scale = 1;
  Activation activation = {};
};

// Adjacent rows of the operands that go through one matrix.
struct RowGroup {
  const Linear* linear;
  int first_row, rows;
};

// With an odd stride, the rows do not all compete for the same sets of the CPU's cache.
inline int odd_stride(int panels) { return (panels | 1) * kWidth; }

class Workspace {
 public:
  Workspace(const Kernels& kernels, Pool& pool, int hidden_size);

  // Calls body(row, thread) for each row, a few rows to a task.
  template <class Body>
  void for_each_row(int rows, const Body& body) {
    const int per_task = std::clamp(rows / pool.threads(), 2, kWidth);
    pool.run(divide_up(rows, per_task), [&](int task, int thread) {
      for (int row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
        body(row, thread);
      }
    });
  }

  // Makes the input of a product with `linear`. source(row, thread) gives a row of `size` values,
  // with space after them for the padding.
  template <class Source>
  void prepare_operand(const Linear& linear, int rows, int size, const Source& source) {
    const Matrix& matrix = linear.matrix;
    operands.reserve(rows, operand_bytes(matrix.format, matrix.inputs));
    for_each_row(rows, [&](int row, int thread) {
      float* values = source(row, thread);
      std::fill(values + size, values + matrix.inputs, 0.0f);
      kernels.prepare_operand(matrix, values, operands[row]);
    });
    add_elapsed(timings.rest);
  }

  void prepare_operand(const Linear& linear, const Input& input);

  // The operands times one matrix, or each group of them times its own.
  void multiply(const Linear& linear, int rows, const Output& output);
  void multiply(const std::vector<RowGroup>& groups, const Output& output);

  // outputs = linear(input)
  void project(const Linear& linear, const Input& input, Rows<float>& outputs);

  // The result is padded as an operand, and lasts until the thread's next call.
  float* normalized(const float* hidden, const Norm& norm, int thread);

  // A block whose result has a norm of its own first adds it to a cleared `branch`.
  Residual cleared(Rows<float>& branch, int tokens) const;
  void add_normalized(const Rows<float>& branch, int tokens, const Norm& norm,
                      const Residual& residual);

  void start_timing() { timed_until_ = std::chrono::steady_clock::now(); }
  void add_elapsed(double& seconds);

  const Kernels& kernels;
  const int hidden_size;
  Pool& pool;
  Rows<std::byte> operands;  // the input of the next product
  Timings timings;

 private:
  // How a group's product is cut into tasks.
  struct Cut {
    RowGroup group;
    int first_task = 0, task_rows = 0, task_panels = 0;
  };

  void run_cuts(const Output& output);

  Rows<float> normalized_;  // [thread]
  std::vector<Cut> cuts_;
  std::chrono::steady_clock::time_point timed_until_;
};

}  // namespace paceline
