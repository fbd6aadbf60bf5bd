// The vector types, and the operations that read the same on every instruction set.
// An instruction set's header defines kLanes, includes this file and adds the rest.
#pragma once

#include <cstdint>
#include <cstring>

#define PLANCHA_INLINE [[gnu::always_inline]] inline
#define PLANCHA_UNROLL _Pragma("GCC unroll 32")
#define PLANCHA_UNROLL_TWICE _Pragma("GCC unroll 2")

namespace plancha::PLANCHA_ISA {

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
// Also stands for four bytes a lane: four consecutive weights of one matrix row.
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
// Sixteen bits for each lane.
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Of an 8-bit float that was sign-extended and shifted up by 7, the bits that make a half.
constexpr int16_t kE4M3Bits = int16_t(0xbf80);

template <class Value>
PLANCHA_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
PLANCHA_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero changes no value, not even -0, so it compiles to a plain broadcast.
PLANCHA_INLINE F32 splat(float value) { return value - F32{}; }
PLANCHA_INLINE U32 splat_word(const void* from) { return load<uint32_t>(from) - U32{}; }

PLANCHA_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

}  // namespace plancha::PLANCHA_ISA
