// Takes values from Python. What does not fit is a ValueError that names it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>

#include "../kernels.h"

namespace paceline {

template <class Value, int kDimensions>
using Array = nanobind::ndarray<Value, nanobind::ndim<kDimensions>, nanobind::c_contig,
                                nanobind::device::cpu>;

template <class Value>
Value as(nanobind::handle value, const char* name, bool convert = true) {
  Value result{};
  if (!nanobind::try_cast(value, result, convert)) {
    throw std::invalid_argument(std::string(name) + " has the wrong type or is out of range");
  }
  return result;
}

template <class Value>
Value field(nanobind::handle record, const char* name) {
  return as<Value>(record.attr(name), name);
}

// The array's own memory, never a converted copy, so that it lasts as long as the record does.
template <class Value, int kDimensions>
Array<Value, kDimensions> borrowed(nanobind::handle record, const char* name) {
  return as<Array<Value, kDimensions>>(record.attr(name), name, /*convert=*/false);
}

inline const Kernels& kernels_named(const std::string& name) {
  for (auto* kernels = supported_kernels(); *kernels; ++kernels) {
    if ((*kernels)->name == name) return **kernels;
  }
  throw std::invalid_argument("this CPU has no instruction set called " + name);
}

inline const Kernels& fastest() { return **supported_kernels(); }

}  // namespace paceline
