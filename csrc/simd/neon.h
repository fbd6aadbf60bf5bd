// Arm's NEON with the dot-product extension. See portable.h for what each operation means.
#pragma once

#include <arm_neon.h>

namespace plancha::PLANCHA_ISA {
constexpr int kLanes = 4;
}

#include "simd/vector.h"

namespace plancha::PLANCHA_ISA {

// Of 32 registers. As with AVX2, an integer tile lets its float sums spill.
constexpr int kFloatTileSums = 24, kFloatTileTokens = 6;
constexpr int kIntTileSums = 16, kIntTileTokens = 4;
constexpr int kPairTileSums = 12, kPairTileTokens = 6;
constexpr int kUnpackedTileSums = 16, kUnpackedTileTokens = 4;

PLANCHA_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
// These give NaN if either is, which every caller accepts as well as `b`.
PLANCHA_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
PLANCHA_INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }

PLANCHA_INLINE F32 load_f16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

PLANCHA_INLINE int16x4_t load_i8_as_words(const void* from) {
  return vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))));
}
PLANCHA_INLINE I32 load_i8(const void* from) { return vmovl_s16(load_i8_as_words(from)); }
PLANCHA_INLINE void store_i8(void* to, I32 value) {
  const int16x4_t words = vmovn_s32(value);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}
PLANCHA_INLINE F32 load_e4m3(const void* from) {
  const int16x4_t halves = vand_s16(vshl_n_s16(load_i8_as_words(from), 7), vdup_n_s16(kE4M3Bits));
  return vcvt_f32_f16(vreinterpret_f16_s16(halves));
}
PLANCHA_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  return U32(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

// No instruction adds neighbouring products, so they are kept apart until the end.
struct PairSums {
  I32 low, high;
};
PLANCHA_INLINE I32 total_of(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }
PLANCHA_INLINE PairSums add_pair(PairSums sums, I16 codes, U32 factors) {
  const int16x8_t halves = int16x8_t(factors);
  return {vmlal_s16(sums.low, vget_low_s16(codes), vget_low_s16(halves)),
          vmlal_high_s16(sums.high, codes, halves)};
}

constexpr bool kQuadsAreUnsigned = false;

PLANCHA_INLINE I32 dot_quads(I32 sum, U32 codes, U32 inputs) {
  return vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
}

}  // namespace plancha::PLANCHA_ISA
