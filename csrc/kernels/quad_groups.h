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
// As a shuffle of bytes, because on Zen 5 a rotation takes the multipliers' turn.
template <size_t... Byte>
PLANCHA_INLINE U32 swap_halves(U32 x, std::index_sequence<Byte...>) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  return U32(__builtin_shufflevector(Bytes(x), Bytes(x), (Byte ^ 2)...));
}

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
  // the other. The low half is the first span's, until they are swapped.
  uint32_t starts;
  int16_t factors[2];  // the second span's, then the first's
  float unit;
  [[no_unique_address]] Totals<Coding> totals;  // in units

  // Reads kLanes / 2 groups, and writes the first `count`, `stride` apart.
  PLANCHA_INLINE static void assign_batch(const float* x, float unit, int count, HalvesGroup* out,
                                          int stride) {
    const F32 peaks = fold_each(
        [&](int span) __attribute__((always_inline)) {
          const float* own = x + span * kQuadSpan;
          return max(abs(load<F32>(own)), abs(load<F32>(own + kQuadSpan - kLanes)));
        },
        [](F32 a, F32 b) { return max(a, b); });
    const F32 factors = factors_for(peaks, unit), inverses = 1 / (factors * unit);
    int8_t unwanted[kGroup];
    const F32 sums = fold_each(
        [&](int span) __attribute__((always_inline)) {
          int8_t* codes = span / 2 < count ? out[span / 2 * stride].codes : unwanted;
          return round_to_int8<kQuadSpan>(x + span * kQuadSpan, splat(inverses[span]),
                                          codes + span % 2 * kQuadSpan);
        },
        [](F32 a, F32 b) { return a + b; });

    const auto starts =
        join_halves(32768 - Coding::kZero * U32(__builtin_convertvector(sums, I32)));
    const auto whole_factors = join_halves(U32(__builtin_convertvector(factors, I32)));
    const F32 scaled = sums * factors;
    for (int index = 0; index < count; ++index, out += stride) {
      out->starts = starts.words[index];
      store(out->factors, whole_factors.words[index] << 16 | whole_factors.words[index] >> 16);
      out->unit = unit;
      if constexpr (HasMinimum<Coding>)
        out->totals.value[0] = scaled[2 * index] + scaled[2 * index + 1];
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
          if (step == kQuadSpan / 4) dot = swap_halves(dot, std::make_index_sequence<4 * kLanes>());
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
