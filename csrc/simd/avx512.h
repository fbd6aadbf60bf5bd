// AVX-512 F, BW, DQ and VL, with VNNI or without. See portable.h for what each operation means.
#pragma once

#include <immintrin.h>

namespace plancha::PLANCHA_ISA {
constexpr int kLanes = 16;
}

#include "simd/vector.h"

namespace plancha::PLANCHA_ISA {

// 24 of the 32 registers hold sums. An integer tile needs two an output: int16 and float.
constexpr int kFloatTileSums = 24, kFloatTileTokens = 12;
constexpr int kIntTileSums = 12, kIntTileTokens = 6;
constexpr int kPairTileSums = 24, kPairTileTokens = 12;
constexpr int kUnpackedTileSums = 12, kUnpackedTileTokens = 6;

PLANCHA_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
PLANCHA_INLINE F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
PLANCHA_INLINE F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }

PLANCHA_INLINE F32 load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
PLANCHA_INLINE I32 load_i8(const void* from) {
  return I32(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
PLANCHA_INLINE void store_i8(void* to, I32 value) {
  store(to, _mm512_cvtepi32_epi8(__m512i(value)));
}

PLANCHA_INLINE F32 load_e4m3(const void* from) {
  const __m256i words = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(words, _mm256_set1_epi16(kE4M3Bits)));
}
PLANCHA_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

PLANCHA_INLINE I32 widen(I16 sums, U32 factors) {
  return I32(_mm512_madd_epi16(__m512i(sums), __m512i(factors)));
}

// The type of the intrinsic's own operands. With any other, GCC keeps each sum of a loop twice.
using PairSums = I32;
PLANCHA_INLINE I32 total_of(PairSums sums) { return sums; }

#ifdef PLANCHA_VNNI
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  return I32(_mm512_dpwssd_epi32(__m512i(sums), __m512i(codes), __m512i(factors)));
}

constexpr bool kQuadsAreUnsigned = true;

PLANCHA_INLINE I32 dot_quads(I32 sum, U32 codes, U32 inputs) {
  return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
}
#else
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  return I32(U32(sums) + U32(widen(codes, factors)));
}

#define PLANCHA_DOT_PAIRS

PLANCHA_INLINE I16 dot_pairs(U32 codes, U32 inputs) {
  return I16(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}
#endif

}  // namespace plancha::PLANCHA_ISA
