#include "embedding.h"

#include <unistd.h>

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

void read_all(const Embedding& table, int token, size_t bytes, void* out) {
  if (pread(table.descriptor, out, bytes, table.offset + token * bytes) != ssize_t(bytes)) {
    throw std::runtime_error("the model's weights file has changed or cannot be read");
  }
}

}  // namespace

void read_embedding(const Embedding& table, int token, int size, float* out) {
  if (table.type == Embedding::Type::kFloat32) {
    return read_all(table, token, size * sizeof(float), out);
  }
  std::vector<uint16_t> stored(size);
  read_all(table, token, size * sizeof(uint16_t), stored.data());
  if (table.type == Embedding::Type::kBfloat16) {
    for (int i = 0; i < size; ++i) out[i] = from_bfloat(stored[i]);
  } else {
    for (int i = 0; i < size; ++i) out[i] = from_half(stored[i]);
  }
}

}  // namespace paceline
