// Arm's i8mm multiplies two tokens by two rows, over eight columns, in one instruction. Its sums
// are the integers that NEON's are, and meet the same float operations, so the bits are the same.
//
// Layout: a block of sums is [token a, row 0][a, 1][b, 0][b, 1]. Unpacked codes are zipped to suit:
// an even step has eight columns of a vector's first two rows, and the odd one those of the rest.
#pragma once

#include "kernels/finish.h"
#include "kernels/lookahead.h"
#include "kernels/quad_groups.h"

namespace plancha::PLANCHA_ISA {

// Half of `a` and the same half of `b`.
template <class Vector>
PLANCHA_INLINE Vector halves(Vector a, Vector b, int half) {
  return half ? __builtin_shufflevector(a, b, 2, 3, 6, 7)
              : __builtin_shufflevector(a, b, 0, 1, 4, 5);
}

// Two floats, and the same two again.
PLANCHA_INLINE F32 twice(const float* from) { return F32(vdupq_n_u64(load<uint64_t>(from))); }

inline void zip_codes(uint32_t (&codes)[kGroup / 4][kPanel]) {
  for (int step = 0; step < kGroup / 4; step += 2) {
    PLANCHA_UNROLL
    for (int row = 0; row < kPanel; row += kLanes) {
      const U32 even = load<U32>(&codes[step][row]), odd = load<U32>(&codes[step + 1][row]);
      store(&codes[step][row], vzip1q_u32(even, odd));
      store(&codes[step + 1][row], vzip2q_u32(even, odd));
    }
  }
}

// Adds the products of a tile's tokens and some unpacked groups to their sums. An odd token out is
// paired with itself.
template <class Plain, int Tokens>
[[gnu::noinline]] void add_zipped_groups(PanelSums* out, const QuadGroup<Plain>* inputs,
                                         const typename Plain::Block* blocks, int groups,
                                         Lookahead& ahead) {
  constexpr int kPairs = ceil_div(Tokens, 2),
                kVectors = tile_vectors(kUnpackedTileSums, 2 * kPairs);
  const auto partner = [](int pair) { return smaller(2 * pair + 1, Tokens - 1); };
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    F32 sums[kPairs][2 * kVectors];
    PLANCHA_UNROLL
    for (int i = 0; i < kPairs * 2 * kVectors; ++i) {
      const int pair = i / (2 * kVectors), at = i % (2 * kVectors), v = first + at / 2;
      sums[pair][at] = halves(out[2 * pair][v], out[partner(pair)][v], at % 2);
    }
    for (int group = 0; group < groups; ++group) {
      ahead.advance<1, 3>();
      const typename Plain::Block& block = blocks[group];
      const QuadGroup<Plain>* own = inputs + group * Tokens;
      PLANCHA_UNROLL
      for (int span = 0; span < 2; ++span) {
        int8x16_t codes[kPairs][2];
        I32 starts[kPairs];
        F32 units[kPairs];
        PLANCHA_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          const auto &a = own[2 * pair], &b = own[partner(pair)];
          PLANCHA_UNROLL
          for (int half = 0; half < 2; ++half)
            codes[pair][half] = int8x16_t(halves(load<U32>(a.codes + span * kQuadSpan),
                                                 load<U32>(b.codes + span * kQuadSpan), half));
          starts[pair] = halves(a.start(span), b.start(span), 0);
          units[pair] = halves(splat(a.scales[span]), splat(b.scales[span]), 0);
        }
        PLANCHA_UNROLL
        for (int at = 0; at < 2 * kVectors; ++at) {
          const int row = (first + at / 2) * kLanes, step = 4 * span + at % 2;
          const auto low = int8x16_t(Plain::codes(block, 0, step, row));
          const auto high = int8x16_t(Plain::codes(block, 0, step + 2, row));
          const F32 scales =
              twice(&block.scales[span * kQuadSpan / Plain::kSpan][row + at % 2 * 2]);
          PLANCHA_UNROLL
          for (int pair = 0; pair < kPairs; ++pair) {
            const I32 dots =
                vmmlaq_s32(vmmlaq_s32(starts[pair], codes[pair][0], low), codes[pair][1], high);
            sums[pair][at] = fma(to_float(dots) * units[pair], scales, sums[pair][at]);
          }
        }
      }
      if constexpr (HasMinimum<Plain>) {
        PLANCHA_UNROLL
        for (int span = 0; span < kGroup / Plain::kSpan; ++span) {
          PLANCHA_UNROLL
          for (int i = 0; i < kPairs * 2 * kVectors; ++i) {
            const int pair = i % kPairs, at = i / kPairs;
            const F32 totals = halves(splat(own[2 * pair].totals.value[span]),
                                      splat(own[partner(pair)].totals.value[span]), 0);
            const float* minimums =
                block.scales[kGroup / Plain::kSpan + span] + first * kLanes + 2 * at;
            sums[pair][at] = fma(twice(minimums), totals, sums[pair][at]);
          }
        }
      }
    }
    PLANCHA_UNROLL
    for (int i = 0; i < Tokens * kVectors; ++i) {
      const int t = i / kVectors, v = i % kVectors;
      out[t][first + v] = halves(sums[t / 2][2 * v], sums[t / 2][2 * v + 1], t % 2);
    }
  }
}

}  // namespace plancha::PLANCHA_ISA
