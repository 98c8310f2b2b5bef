// Rounds floats to the block formats of `--quantization int4`.
#pragma once

#include "feedback.h"

namespace paceline {

bool can_round_to(Format format);

// Packs `count` rows of `columns` weights into adjacent panels. With `input_scales` the matrix is a
// rotated one (formats.h). `feedback` may be null too.
void round_rows(Format format, const float* rows, int count, int columns, const float* input_scales,
                const Feedback* feedback, std::byte* panels);

}  // namespace paceline
