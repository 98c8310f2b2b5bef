// Builds the kernels from what an instruction set's file has defined before including this:
//
//   kFloatsInRegisters           how many sums of 16 floats a tile may hold
//   multiply_add, larger_lanes   on a Vector
//   widen, narrow                between a Vector and Half or Bfloat
//   Int8::kRows                  rows in an int8 tile
//   Int8::load                   a quad of weights for each of a Vector's outputs
//   Int8::begin, add, end        the sums of a run of kQuadsPerRun quads
#pragma once

#include "attention.h"
#include "ceilings.h"
#include "matmul.h"
#include "quantize.h"
#include "rows.h"

namespace paceline {
namespace {

constexpr Kernels kernels_called(const char* name) {
  return {name,   pack,     encode,  multiply,     normalize, rotate,    remember,
          attend, conclude, maximum, exponentiate, tally,     only_read, only_multiply};
}

}  // namespace
}  // namespace paceline
