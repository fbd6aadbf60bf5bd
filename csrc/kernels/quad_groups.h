// Groups for instruction sets that add four products of bytes to an int32: VNNI and NEON.
//
// Layout: each of a group's two scales is for a span of 16 columns in a row.
#pragma once

#include "kernels/groups.h"

namespace plancha::PLANCHA_ISA {

constexpr int kQuadSpan = kGroup / 2;

template <class Coding>
struct QuadGroup : IntegerGroup {
  // Signed codes become unsigned by flipping their top bit, which adds 128 to each.
  static constexpr bool kFlipped = kQuadsAreUnsigned && Coding::kMaxCode == kSigned;
  static constexpr int kZero = Coding::kZero + (kFlipped ? 128 : 0);

  int8_t codes[kGroup];
  float scales[2];
  // What each span's sum starts from: the zero point's share.
  [[no_unique_address]] Optional<kZero != 0, int32_t[2]> starts;
  [[no_unique_address]] Totals<Coding> totals;

  PLANCHA_INLINE void assign(const float* x) {
    float sums[2];
    PLANCHA_UNROLL
    for (int span = 0; span < 2; ++span) {
      const float* own = x + span * kQuadSpan;
      F32 peaks = splat(1e-25f);
      PLANCHA_UNROLL
      for (int i = 0; i < kQuadSpan; i += kLanes) peaks = max(peaks, abs(load<F32>(own + i)));
      const float unit = largest_lane(peaks) * (1.f / 127);
      const F32 rounded = round_to_int8<kQuadSpan>(own, splat(1 / unit), codes + span * kQuadSpan);
      sums[span] = sum_of_lanes(rounded);
      const bool is_number = sums[span] == sums[span];
      scales[span] = is_number ? unit : sums[span];
      if constexpr (kZero != 0) starts.value[span] = is_number ? -kZero * int(sums[span]) : 0;
    }
    if constexpr (HasMinimum<Coding> && Coding::kSpan == kGroup)
      totals.value[0] = sums[0] * scales[0] + sums[1] * scales[1];
    else if constexpr (HasMinimum<Coding>)
      totals.value[0] = sums[0] * scales[0], totals.value[1] = sums[1] * scales[1];
  }

  template <class Format, int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const QuadGroup* inputs,
                                        const typename Format::Block& block, int group, int row) {
    PLANCHA_UNROLL
    for (int span = 0; span < 2; ++span) {
      I32 dots[Tokens][Vectors];
      PLANCHA_UNROLL
      for (int done = 0; done < kQuadSpan / 4; ++done) {
        const int step = span * kQuadSpan / 4 + done;
        U32 weights[Vectors];
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          weights[v] = Format::codes(block, group, step, row + v * kLanes) ^ kFlipped * 0x80808080;
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const U32 input = splat_word(inputs[t].codes + 4 * step);
          PLANCHA_UNROLL
          for (int v = 0; v < Vectors; ++v)
            dots[t][v] = dot_quads(done ? dots[t][v] : inputs[t].start(span), weights[v], input);
        }
      }
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int first = row + v * kLanes;
        const F32 scales = Format::scale(block, group, span * kQuadSpan / Format::kSpan, first);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sums[t][v] = fma(to_float(dots[t][v]) * inputs[t].scales[span], scales, sums[t][v]);
      }
    }
    add_minimums<Format>(sums, inputs, block, group, row);
  }

  PLANCHA_INLINE I32 start(int span) const {
    if constexpr (kZero != 0) return I32(splat_word(&starts.value[span]));
    return I32{};
  }
};

#ifdef PLANCHA_VNNI
// With VNNI, the two scales of a group would cost four float multiplies beside its eight integer
// ones, and all of them compete for the same pipes. For small codes this needs only two: the sums
// of both spans are gathered in the halves of a lane, and one multiply applies both factors.
template <class Coding>
struct HalvesGroup : IntegerGroup {
  static constexpr int kLargest = larger(Coding::kZero, Coding::kMaxCode - Coding::kZero);
  static constexpr bool kFits = Coding::kMaxCode != kSigned && Coding::kSpan == kGroup &&
                                kLargest * kQuadSpan * 127 <= INT16_MAX;

  int8_t codes[kGroup];
  // What the halves start from: the zero point's share, and 32768, so that neither borrows from
  // the other. The low half is the first span's, until the lane is rotated.
  uint32_t starts;
  int16_t factors[2];  // the second span's, then the first's
  float unit;
  [[no_unique_address]] Totals<Coding> totals;  // in units

  // Writes a row's groups `stride` apart. The scales of kLanes spans are worked out together.
  static void assign_row(const float* row, int columns, HalvesGroup* out, int stride) {
    const float unit = unit_of(row, columns);
    const int spans = columns / kQuadSpan;
    for (int first = 0; first < spans; first += kLanes) {
      // Past the row's end, its last span is done again.
      const auto span_at = [&](int lane) { return smaller(first + lane, spans - 1); };
      const F32 peaks = fold_each(
          [&](int lane) __attribute__((always_inline)) {
            const float* x = row + span_at(lane) * kQuadSpan;
            return max(abs(load<F32>(x)), abs(load<F32>(x + kQuadSpan - kLanes)));
          },
          [](F32 a, F32 b) { return max(a, b); });
      const F32 factors = factors_for(peaks, unit), inverses = 1 / (factors * unit);
      const F32 sums = fold_each(
          [&](int lane) __attribute__((always_inline)) {
            const int span = span_at(lane);
            return round_to_int8<kQuadSpan>(row + span * kQuadSpan, splat(inverses[lane]),
                                            out[span / 2 * stride].codes + span % 2 * kQuadSpan);
          },
          [](F32 a, F32 b) { return a + b; });

      const U32 starts = 32768 - Coding::kZero * U32(__builtin_convertvector(sums, I32));
      const I32 whole_factors = __builtin_convertvector(factors, I32);
      const F32 scaled = sums * factors;
      for (int lane = 0; lane < smaller(kLanes, spans - first); lane += 2) {
        HalvesGroup& group = out[(first + lane) / 2 * stride];
        group.starts = join_halves(starts, lane);
        store(group.factors, whole_factors[lane + 1] | whole_factors[lane] << 16);
        group.unit = unit;
        if constexpr (HasMinimum<Coding>) group.totals.value[0] = scaled[lane] + scaled[lane + 1];
      }
    }
  }

  template <class Format, int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const HalvesGroup* inputs,
                                        const typename Format::Block& block, int group, int row) {
    U32 dots[Tokens][Vectors];
    PLANCHA_UNROLL
    for (int step = 0; step < kGroup / 4; ++step) {
      U32 weights[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        weights[v] = Format::codes(block, group, step, row + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 input = splat_word(inputs[t].codes + 4 * step);
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          U32& dot = dots[t][v];
          if (step == 0) dot = splat_word(&inputs[t].starts);
          if (step == kQuadSpan / 4) dot = dot << 16 | dot >> 16;
          dot = U32(dot_quads(I32(dot), weights[v], input));
        }
      }
    }
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const F32 scales = Format::scale(block, group, 0, row + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const I32 product = widen(I16(dots[t][v] ^ 0x80008000), splat_word(inputs[t].factors));
        sums[t][v] = fma(to_float(product), scales, sums[t][v]);
      }
    }
    add_minimums<Format>(sums, inputs, block, group, row);
  }
};

template <class Coding>
using GroupFor =
    std::conditional_t<HalvesGroup<Coding>::kFits, HalvesGroup<Coding>, QuadGroup<Coding>>;
#else
template <class Coding>
using GroupFor = QuadGroup<Coding>;
#endif

}  // namespace plancha::PLANCHA_ISA
