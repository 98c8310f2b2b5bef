// Looks up a token's vector.
#pragma once

#include "model.h"

namespace paceline {

// Writes `size` floats.
void read_embedding(const Embedding& table, int token, int size, float* out);

}  // namespace paceline
