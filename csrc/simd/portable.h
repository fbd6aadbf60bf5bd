// The fallback for any little-endian CPU, in the compiler's own 128-bit vectors. It also
// documents the operations that each instruction set must supply.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace plancha::PLANCHA_ISA {
constexpr int kLanes = 4;
}

#include "simd/vector.h"

namespace plancha::PLANCHA_ISA {

// A matmul tile holds at most this many vectors of sums, for at most this many tokens.
constexpr int kFloatTileSums = 8, kFloatTileTokens = 4;
constexpr int kIntTileSums = 4, kIntTileTokens = 4;
constexpr int kPairTileSums = 8, kPairTileTokens = 4;  // of int16 products, in attention
constexpr int kUnpackedTileSums = 8, kUnpackedTileTokens = 4;

// Rounds twice: emulating a fused multiply-add is dozens of times slower.
PLANCHA_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
// Both give `b` if either is NaN.
PLANCHA_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
PLANCHA_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }

using Bytes = int8_t __attribute__((vector_size(kLanes)));
constexpr int32_t kHalfRebias = (127 - 15) << 23;

// Subnormal halves go through an integer, as the kernels flush subnormal floats to zero.
PLANCHA_INLINE F32 load_f16(const void* from) {
  const U32 bits = __builtin_convertvector(load<Halves>(from), U32);
  const I32 size = I32(bits & 0x7fff);
  const I32 normal = (size << 13) + kHalfRebias + ((size >= 0x7c00) & kHalfRebias);
  const I32 magnitude = size < 0x400 ? I32(to_float(size) * 0x1p-24f) : normal;
  return F32(U32(magnitude) | (bits & 0x8000) << 16);
}

PLANCHA_INLINE I32 load_i8(const void* from) {
  return __builtin_convertvector(load<Bytes>(from), I32);
}
PLANCHA_INLINE void store_i8(void* to, I32 value) {
  store(to, __builtin_convertvector(value, Bytes));
}

// Floats of 8 bits, divided by 256: each is read as the half that has the same bits.
PLANCHA_INLINE F32 load_e4m3(const void* from) {
  const Halves halves = __builtin_convertvector(load_i8(from) * 128 & kE4M3Bits, Halves);
  return load_f16(&halves);
}

// Replaces each byte, which must be below 16, with that entry of the table.
PLANCHA_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  int8_t bytes[sizeof indices];
  store(bytes, indices);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
}

// Multiplies the two halves of each lane by its two int16 factors, and adds them.
PLANCHA_INLINE I32 widen(I16 sum, U32 factors) {
#ifdef __SSE2__
  return I32(_mm_madd_epi16(__m128i(sum), __m128i(factors)));
#else
  return (I32(U32(sum) << 16) >> 16) * (I32(factors << 16) >> 16) +
         (I32(sum) >> 16) * (I32(factors) >> 16);
#endif
}

// Running sums of those, in whatever form is fastest. They wrap.
using PairSums = U32;
PLANCHA_INLINE I32 total_of(PairSums sums) { return I32(sums); }
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  return sums + U32(widen(codes, factors));
}

// An instruction set that can add all four of a lane's byte products to its sum supplies that as
// dot_quads, and kQuadsAreUnsigned for its codes, in place of the rest of this file.
#define PLANCHA_DOT_PAIRS

// Multiplies each lane's four small unsigned codes by four signed inputs. The first two products
// are summed in one half of the lane, and the last two in the other.
PLANCHA_INLINE I16 dot_pairs(U32 codes, U32 inputs) {
  const auto even = [](U32 bytes) { return I16(bytes << 8) >> 8; };
  const auto odd = [](U32 bytes) { return I16(bytes) >> 8; };
  return even(codes) * even(inputs) + odd(codes) * odd(inputs);
}

}  // namespace plancha::PLANCHA_ISA
