// Stands in for the compiler's header: AVX2 is real, and AVX-512 and VNNI come from SIMDe.
#pragma once

#include_next <immintrin.h>

#include <simde/x86/avx512.h>

#define __m512i simde__m512i
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_abs_epi8 simde_mm512_abs_epi8
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_mask_sub_epi8 simde_mm512_mask_sub_epi8
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_movepi8_mask simde_mm512_movepi8_mask
#define _mm512_setzero_si512 simde_mm512_setzero_si512
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8

// SIMDe lacks these conversions, so each is made of its 256-bit halves.
inline simde__m512 widen_halves(__m256i x) {
  return simde_mm512_insertf32x8(
      simde_mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(x))),
      _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)), 1);
}
typedef signed char SixteenBytes __attribute__((vector_size(16)));
typedef int SixteenInts __attribute__((vector_size(64)));

#define _mm512_cvtph_ps widen_halves
#define _mm512_cvtepi8_epi32(x) __builtin_convertvector(SixteenBytes(x), SixteenInts)
#define _mm512_cvtepi32_epi8(x) __builtin_convertvector(SixteenInts(x), SixteenBytes)
