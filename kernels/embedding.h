// Reads a token's vector from the checkpoint.
#pragma once

#include "model.h"

namespace paceline {

// Writes `size` floats, or throws if the file can no longer be read.
void read_embedding(const Embedding& table, int token, int size, float* out);

}  // namespace paceline
