// The native side of runners/cpu/matrices.py: packs matrices, and reads their records.
#pragma once

#include <nanobind/nanobind.h>

#include "../model.h"

namespace paceline {

Matrix read_matrix(nanobind::handle matrix);
Embedding read_embedding_table(nanobind::handle embedding);

void bind_matrices(nanobind::module_& module);

}  // namespace paceline
