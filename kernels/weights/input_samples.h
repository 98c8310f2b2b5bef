// What a matrix's inputs are like, learnt from the rows that go through it.
#pragma once

#include <random>
#include <vector>

#include "../formats.h"

namespace paceline {

// Every row counts as if it had a length of 1. Otherwise the first token of a text, whose
// activations can be a thousand times as large, would outweigh all the others.
class InputSamples {
 public:
  InputSamples(int inputs, int capacity);

  // `rows` are operands that were not rotated.
  void record(const QuantizedBlock* rows, int count);

  int inputs() const { return squares_.size(); }
  int seen() const { return seen_; }
  const std::vector<float>& squares() const { return squares_; }  // for each input, of all rows

  // A fair sample of the rows.
  int kept() const { return seen_ < capacity_ ? seen_ : capacity_; }
  void read(int row, float* out) const;

 private:
  const int capacity_;
  int seen_ = 0;
  std::vector<float> squares_;
  std::vector<int8_t> values_;  // [kept row][input]
  std::vector<float> scales_;   // [kept row][block]
  std::minstd_rand random_;
};

}  // namespace paceline
