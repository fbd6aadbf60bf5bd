// AVX2 with FMA and F16C, and with AVX-VNNI or without. See portable.h for what each operation
// means.
#pragma once

#include <immintrin.h>

namespace plancha::PLANCHA_ISA {
constexpr int kLanes = 8;
}

#include "simd/vector.h"

namespace plancha::PLANCHA_ISA {

// Of 16 registers. An integer tile keeps only its int16 sums in them: the float ones are
// touched once a group, and spilling those costs less than unpacking weights more often.
constexpr int kFloatTileSums = 12, kFloatTileTokens = 6;
constexpr int kIntTileSums = 8, kIntTileTokens = 4;
constexpr int kPairTileSums = 12, kPairTileTokens = 6;
constexpr int kUnpackedTileSums = 10, kUnpackedTileTokens = 5;

PLANCHA_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
PLANCHA_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
PLANCHA_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }

PLANCHA_INLINE F32 load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
PLANCHA_INLINE I32 load_i8(const void* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
PLANCHA_INLINE void store_i8(void* to, I32 value) {
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)),
                                        _mm256_extracti128_si256(__m256i(value), 1));
  store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

PLANCHA_INLINE F32 load_e4m3(const void* from) {
  const __m128i words = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
  return _mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(words, 7), _mm_set1_epi16(kE4M3Bits)));
}
PLANCHA_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return U32(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

PLANCHA_INLINE I32 widen(I16 sums, U32 factors) {
  return I32(_mm256_madd_epi16(__m256i(sums), __m256i(factors)));
}

// The type of the intrinsic's own operands. With any other, GCC keeps each sum of a loop twice.
using PairSums = I32;
PLANCHA_INLINE I32 total_of(PairSums sums) { return sums; }

#ifdef PLANCHA_VNNI
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  return I32(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(factors)));
}

constexpr bool kQuadsAreUnsigned = true;

PLANCHA_INLINE I32 dot_quads(I32 sum, U32 codes, U32 inputs) {
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(inputs)));
}
#else
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  return I32(U32(sums) + U32(widen(codes, factors)));
}

#define PLANCHA_DOT_PAIRS

PLANCHA_INLINE I16 dot_pairs(U32 codes, U32 inputs) {
  return I16(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}
#endif

}  // namespace plancha::PLANCHA_ISA
