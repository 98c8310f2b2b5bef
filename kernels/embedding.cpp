#include "embedding.h"

#include <cmath>
#include <cstring>

namespace paceline {
namespace {

float from_bfloat(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f, fraction = bits & 0x3ff;
  if (exponent == 0x1f) return NAN;
  const float size =
      exponent == 0 ? fraction * 0x1p-24f : (fraction + 0x400) * 0x1p-25f * float(1 << exponent);
  return bits >> 15 ? -size : size;
}

}  // namespace

void read_embedding(const Embedding& table, int token, int size, float* out) {
  const std::byte* row = table.data + table.value_bytes() * size * token;
  if (table.type == Embedding::Type::kFloat32) {
    std::memcpy(out, row, size * sizeof(float));
    return;
  }
  for (int i = 0; i < size; ++i) {
    uint16_t bits;
    std::memcpy(&bits, row + i * sizeof bits, sizeof bits);
    out[i] = table.type == Embedding::Type::kBfloat16 ? from_bfloat(bits) : from_half(bits);
  }
}

}  // namespace paceline
