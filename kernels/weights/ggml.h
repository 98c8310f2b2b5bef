// Moves the codes and scales of ggml's quantized types into panels, changing none of them.
#pragma once

#include "../formats.h"

namespace paceline {

// The bytes in which ggml stores a row. It is 0 if the format is not one of its types, or if the
// columns are not whole blocks of that type.
size_t ggml_row_bytes(Format format, int columns);

// Packs up to 16 rows. Returns false if a scale is not a number, or absurdly large.
bool pack_ggml(Format format, const uint8_t* rows, int count, int columns, std::byte* panel);

}  // namespace paceline
