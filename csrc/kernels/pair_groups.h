// Groups for instruction sets that multiply bytes in pairs, and sum each pair in an int16.
//
// Layout: the first two columns of every four sum in the low half of a lane, and the last two in
// the high half. Each half has its own factor, and the multiply that widens them applies both.
#pragma once

#include "kernels/groups.h"

namespace plancha::PLANCHA_ISA {

// Of every four lanes. It leaves the low half's columns in the even ones.
template <size_t... Lane>
PLANCHA_INLINE F32 swap_middle_lanes(F32 x, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(x, x, (Lane / 4 * 4 + Lane % 2 * 2 + Lane / 2 % 2)...);
}

template <class Coding>
struct PairGroup : IntegerGroup {
  // As many columns as an int16 can sum, with codes counted from their zero point.
  static constexpr int kLargest = larger(Coding::kZero, Coding::kMaxCode - Coding::kZero);
  static constexpr int kSpan = kLargest * 127 * Coding::kSpan / 2 <= INT16_MAX ? Coding::kSpan : 16;
  static constexpr int kSpans = kGroup / kSpan;
  static_assert(kLargest * 127 * kSpan / 2 <= INT16_MAX);

  int8_t codes[kGroup];
  int16_t factors[2];
  float unit;
  // What each span's halves start from: the zero point's share. They may wrap on the way.
  [[no_unique_address]] Optional<Coding::kZero != 0, uint32_t[kSpans]> starts;
  [[no_unique_address]] Totals<Coding> totals;  // in units

  // Reads kLanes / 2 groups, and writes the first `count`, `stride` apart. Lanes 2i and 2i + 1 work
  // out the halves of group i.
  PLANCHA_INLINE static void assign_batch(const float* x, float unit, int count, PairGroup* out,
                                          int stride) {
    const F32 peaks = fold_halves(
        [&](int index) __attribute__((always_inline)) {
          F32 sizes = {};
          PLANCHA_UNROLL
          for (int i = 0; i < kGroup; i += kLanes)
            sizes = max(sizes, abs(load<F32>(x + index * kGroup + i)));
          return sizes;
        },
        [](F32 a, F32 b) { return max(a, b); });
    const F32 factors = factors_for(peaks, unit), inverses = 1 / (factors * unit);
    const auto whole_factors = join_halves(U32(__builtin_convertvector(factors, I32)));

    int8_t unwanted[kGroup];
    JoinedHalves starts[kSpans];
    F32 own_totals[kGroup / Coding::kSpan] = {};
    PLANCHA_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const F32 sums = fold_halves(
          [&](int index) __attribute__((always_inline)) {
            const F32 inverse = (lane_numbers() & 2) == 0 ? splat(inverses[2 * index])
                                                          : splat(inverses[2 * index + 1]);
            int8_t* codes = index < count ? out[index * stride].codes : unwanted;
            return round_to_int8<kSpan>(x + index * kGroup + span * kSpan, inverse,
                                        codes + span * kSpan);
          },
          [](F32 a, F32 b) { return a + b; });
      own_totals[span * kSpan / Coding::kSpan] += sums;
      starts[span] = join_halves(-Coding::kZero * U32(__builtin_convertvector(sums, I32)));
    }
    for (F32& each : own_totals) each *= factors;
    for (int index = 0; index < count; ++index, out += stride) {
      store(out->factors, whole_factors.words[index]);
      out->unit = unit;
      if constexpr (Coding::kZero != 0)
        for (int span = 0; span < kSpans; ++span)
          out->starts.value[span] = starts[span].words[index];
      if constexpr (HasMinimum<Coding>)
        for (int span = 0; span < kGroup / Coding::kSpan; ++span)
          out->totals.value[span] = own_totals[span][2 * index] + own_totals[span][2 * index + 1];
    }
  }

  template <class Format, int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const PairGroup* inputs,
                                        const typename Format::Block& block, int group, int row) {
    PLANCHA_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      // Or the compiler keeps the first span's factors for the second, and spills its sums.
      if (span > 0) asm volatile("" ::: "memory");
      U16 halves[Tokens][Vectors] = {};
      PLANCHA_UNROLL
      for (int step = span * kSpan / 4; step < (span + 1) * kSpan / 4; ++step) {
        U32 weights[Vectors];
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          weights[v] = Format::codes(block, group, step, row + v * kLanes);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const U32 input = splat_word(inputs[t].codes + 4 * step);
          PLANCHA_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            if constexpr (Coding::kZero != 0)
              if (step == span * kSpan / 4)
                halves[t][v] = U16(splat_word(&inputs[t].starts.value[span]));
            halves[t][v] += U16(dot_pairs(weights[v], input));
          }
        }
      }
      F32 scales[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        scales[v] = Format::scale(block, group, span * kSpan / Format::kSpan, row + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 factors = splat_word(inputs[t].factors);
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[t][v] = fma(to_float(widen(I16(halves[t][v]), factors)), scales[v], sums[t][v]);
      }
    }
    add_minimums<Format>(sums, inputs, block, group, row);
  }

 private:
  // Lanes 2i and 2i + 1 of the result combine the lanes of vector(i) that belong to each half.
  template <class Source, class Combine>
  PLANCHA_INLINE static F32 fold_halves(Source vector, Combine combine) {
    const auto by_half = [&](int index) __attribute__((always_inline)) {
      return swap_middle_lanes(vector(index), std::make_index_sequence<kLanes>());
    };
    return fold_each<kLanes / 2>(by_half, combine);
  }
};

// A pair of 8-bit products can overflow an int16, and the ways round that take as many
// instructions as multiplying int16s does. So here signed codes take the finer activations.
template <class Coding>
struct Int16Group : IntegerGroup {
  int16_t codes[kGroup / 4][2][2];  // [step][even or odd column][which of the two]
  float scale;
  Optional<true, float[1]> totals;
  static_assert(Coding::kSpan == kGroup || !HasMinimum<Coding>);

  PLANCHA_INLINE void assign(const float* x) {
    F32 peaks = splat(1e-25f), sum = {};
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
    // A whole multiple of 127, so that what is exact as int8 is exact here too.
    const float unit = largest_lane(peaks) * (1.f / (127 * 256));
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const F32 rounded = nearest(load<F32>(x + i) * (1 / unit));
      const F32 paired = swap_middle_lanes(rounded, std::make_index_sequence<kLanes>());
      store(codes[i / 4], __builtin_convertvector(__builtin_convertvector(paired, I32), Halves));
      sum += rounded;
    }
    const float total = totals.value[0] = sum_of_lanes(sum) * unit;
    scale = total == total ? unit : total;  // passes on a NaN
  }

  template <class Format, int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const Int16Group* inputs,
                                        const typename Format::Block& block, int group, int row) {
    PLANCHA_UNROLL
    for (int span = 0; span < kGroup / Format::kSpan; ++span) {
      I32 dots[Tokens][Vectors] = {};
      PLANCHA_UNROLL
      for (int half_step = 0; half_step < Format::kSpan / 2; ++half_step) {
        const int step = span * Format::kSpan / 4 + half_step / 2, odd = half_step % 2;
        I16 weights[Vectors];
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          weights[v] = wide_codes<Format>(block, group, step, odd, row + v * kLanes);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const U32 input = splat_word(inputs[t].codes[step][odd]);
          PLANCHA_UNROLL
          for (int v = 0; v < Vectors; ++v) dots[t][v] += widen(weights[v], input);
        }
      }
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const F32 scales = Format::scale(block, group, span, row + v * kLanes);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t)
          sums[t][v] = fma(to_float(dots[t][v]) * inputs[t].scale, scales, sums[t][v]);
      }
    }
    add_minimums<Format>(sums, inputs, block, group, row);
  }
};

template <class Coding>
using GroupFor =
    std::conditional_t<Coding::kMaxCode == kSigned, Int16Group<Coding>, PairGroup<Coding>>;

}  // namespace plancha::PLANCHA_ISA
