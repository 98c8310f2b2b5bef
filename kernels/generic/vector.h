// One machine vector, in the compiler's own vector types. An instruction set's file defines
// PACELINE_LANES, includes this, adds the few operations that need intrinsics, and includes
// table.h.
//
// All of generic/ lies in an unnamed namespace and calls nothing from the standard library's
// headers. Otherwise the linker could keep an AVX-512 copy of a function for every CPU.
#pragma once

#include <utility>

#include "../kernels.h"

#define PACELINE_INLINE inline __attribute__((always_inline))
#define PACELINE_LAMBDA __attribute__((always_inline))
#define PACELINE_UNROLL _Pragma("GCC unroll 16")

namespace paceline {
namespace {

constexpr int kLanes = PACELINE_LANES;

using Vector = float __attribute__((vector_size(4 * kLanes)));
using IntVector = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVector = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Value>
PACELINE_INLINE Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
PACELINE_INLINE void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// A vector whose lane i is lane(i). Compilers turn this into one shuffle or constant.
template <class Result, class Lane, int... kIndex>
PACELINE_INLINE Result from_lanes(Lane lane, std::integer_sequence<int, kIndex...>) {
  return Result{lane(kIndex)...};
}

template <class Result, class Lane>
PACELINE_INLINE Result from_lanes(Lane lane) {
  return from_lanes<Result>(lane, std::make_integer_sequence<int, kLanes>{});
}

PACELINE_INLINE IntVector broadcast_word(const void* word) {
  return IntVector{} + read<int32_t>(word);
}

template <class Number>
PACELINE_INLINE Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
PACELINE_INLINE Number greater(Number a, Number b) {
  return a > b ? a : b;
}

// The same value, but the compiler no longer knows where it came from. Without this it regroups a
// long integer sum into a tree, which needs more registers than there are.
template <class Value>
PACELINE_INLINE Value opaque(Value value) {
#if defined(__x86_64__) && (PACELINE_LANES < 16 || defined(__AVX512F__))
  asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(value));
#endif
  return value;
}

template <class Value>
PACELINE_INLINE Value* opaque(Value* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Takes an integer address, since what lies ahead may be outside any array.
PACELINE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

PACELINE_INLINE uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

}  // namespace
}  // namespace paceline
