// Builds the kernels from what an instruction set's file has defined before including this:
//
//   kFloatsInRegisters           how many sums of 16 floats a tile may hold
//   multiply_add, max_lanes      on a Vector
//   widen                        to a Vector, from Half or Bfloat
//   load_pairs                   a Pair for each of a Vector's lanes, in the order that suits
//   dot_pairs dot_pairs                    adds each lane's dot product with one Pair, which is in
//   every lane Int8::kRows                  rows in an int8 tile Int8::load                   a
//   quad of weights for each of a Vector's outputs Int8::from_codes             the same from
//   unsigned codes of fewer than 8 bits Int8::begin, add, end        the sums of a run of
//   kQuadsPerRun quads FullRangeInt8                as Int8, for weights and activations whose
//   norms have no bound look_up                      each byte of a BitVector in a table of 16
#pragma once

#include "attention.h"
#include "block_matmul.h"
#include "ceilings.h"
#include "matmul.h"
#include "quantize.h"
#include "recurrence.h"
#include "rows.h"
#include "text_attention.h"

namespace paceline {
namespace {

void multiply(const Product& product) {
  switch (product.matrix.format) {
    case Format::kInt8:
      return multiply_int8(product);
    case Format::kBfloat16:
      return multiply_floats<Bfloat>(product);
    case Format::kFloat32:
      return multiply_floats<float>(product);
    default:
      return multiply_blocks(product);
  }
}

constexpr Kernels make_kernels(const char* name) {
  return {name,
          pack,
          prepare_operand,
          multiply,
          rms_norm,
          rope,
          add_scaled,
          apply_gate,
          soft_cap,
          store_kv,
          attend,
          merge_partials,
          convolve,
          delta_rule,
          maximum,
          exponentiate,
          sum_at_least,
          layer_norm,
          activate,
          attend_within_text,
          prepare_remainder,
          only_read,
          only_multiply};
}

}  // namespace
}  // namespace paceline
