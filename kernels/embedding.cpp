#include "embedding.h"

#include <algorithm>
#include <cstring>

#include "weights/hadamard.h"
#include "weights/superblock.h"

namespace paceline {
namespace {

float from_bfloat(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

void read_row(const Matrix& matrix, int row, int size, float* out) {
  const std::byte* panel = matrix.data + row / kWidth * panel_bytes(matrix.format, matrix.inputs);
  float weights[kSuperblock];
  for (int first = 0; first < size; first += kSuperblock) {
    read_superblock(matrix.format, matrix.inputs, first, row % kWidth, panel, weights);
    for (int at = 0; matrix.input_scales && at < std::min(kSuperblock, size - first);
         at += kGroup) {
      hadamard(weights + at);
      for (int i = at; i < at + kGroup; ++i) weights[i] *= matrix.input_scales[first + i];
    }
    std::copy_n(weights, std::min(kSuperblock, size - first), out + first);
  }
}

}  // namespace

void read_embedding(const Embedding& table, int token, int size, float* out) {
  if (table.type == Embedding::Type::kMatrix) return read_row(table.matrix, token, size, out);
  const std::byte* row = table.data + table.value_bytes() * size * token;
  if (table.type == Embedding::Type::kFloat32) {
    std::memcpy(out, row, size * sizeof(float));
    return;
  }
  for (int i = 0; i < size; ++i) {
    uint16_t bits;
    std::memcpy(&bits, row + i * sizeof bits, sizeof bits);
    out[i] = table.type == Embedding::Type::kBfloat16 ? from_bfloat(bits) : to_float(Half{bits});
  }
}

}  // namespace paceline
