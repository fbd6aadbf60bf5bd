// A group of 32 activations as a weight format wants it, and its product with a tile of weights.
// Each output has one chain of float operations, in rising column order, for any tile shape.
//
// Layout: a Group is 32 floats, or 32 integer codes and their scales, all of one token.
#pragma once

#include "kernels/formats.h"

namespace plancha::PLANCHA_ISA {

#ifdef PLANCHA_DOT_PAIRS
constexpr bool kPairs = true, kQuadsAreUnsigned = false;
#else
constexpr bool kPairs = false;
#endif

enum class Precision { kFloat, kInt8, kInt8Halves, kInt16 };

template <class Format>
constexpr Precision precision_for() {
  if constexpr (!Format::kQuantised) return Precision::kFloat;
#ifdef PLANCHA_VNNI
  else if constexpr (Format::kSpan == kGroup && Format::kMaxCode != kSigned && !HasMinimum<Format>)
    return Precision::kInt8Halves;
#endif
  else
    return kPairs && Format::kMaxCode == kSigned ? Precision::kInt16 : Precision::kInt8;
}

template <class Format, Precision = precision_for<Format>()>
struct Group {
  static constexpr int kTileSums = kFloatTileSums, kTileTokens = kFloatTileTokens;

  float values[kGroup];

  PLANCHA_INLINE void assign(const float* x) { std::memcpy(values, x, sizeof values); }

  template <int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const Group* inputs,
                                        const typename Format::Block& block, int group, int row) {
    PLANCHA_UNROLL_TWICE
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      PLANCHA_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        F32 weights[Vectors];
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          weights[v] = Format::weights(block, group, 2 * pair + odd, row + v * kLanes);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const F32 input = splat(inputs[t].values[2 * pair + odd]);
          PLANCHA_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(weights[v], input, sums[t][v]);
        }
      }
    }
  }
};

template <class Format, int Vectors, int Tokens>
PLANCHA_INLINE void add_minimum(F32 (&sums)[Tokens][Vectors], int v, const auto* inputs,
                                const typename Format::Block& block, int group, int row) {
  if constexpr (HasMinimum<Format>) {
    const F32 minimums = Format::minimum(block, group, row + v * kLanes);
    PLANCHA_UNROLL
    for (int t = 0; t < Tokens; ++t) sums[t][v] = fma(minimums, splat(inputs[t].total), sums[t][v]);
  }
}

// Quantised weights take int8 activations. One outlier coarsens all that share its scale, so a
// group has two, which halves the KL divergence. Where bytes are multiplied in pairs, one scale is
// for the first two columns of every four and one for the last two: these sum in separate halves
// of a lane, and the multiply that widens them applies both scales for free. Elsewhere each scale
// is for 16 columns in a row.
template <class Format>
struct Group<Format, Precision::kInt8> {
  static constexpr int kTileSums = kIntTileSums, kTileTokens = kIntTileTokens;
  static constexpr int kSpan = kPairs ? Format::kSpan : 16;
  static constexpr int kSpans = kGroup / kSpan, kSpanSteps = kSpan / 4;
  // Signed codes become unsigned by flipping their top bit, which adds 128 to each.
  static constexpr bool kFlipped = kQuadsAreUnsigned && Format::kMaxCode == kSigned;
  static constexpr float kZero = Format::kZero + (kFlipped ? 128 : 0);
  static constexpr float kMaxFactor = 1024;

  struct Span {
    float scale;
    float offset;  // what the weights' zero point adds to the span's product
  };
  int8_t codes[kGroup];
  int16_t factors[2];  // with pairs, a code's worth is its half's factor times the scale
  float total;         // of the activations as rounded
  Span spans[kSpans];

#ifdef PLANCHA_DOT_PAIRS
  PLANCHA_INLINE void assign(const float* x) {
    const I32 is_second = (lane_numbers() & 2) != 0;
    F32 firsts = splat(1e-25f), seconds = firsts;
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const F32 sizes = abs(load<F32>(x + i));
      firsts = is_second ? firsts : max(firsts, sizes);
      seconds = is_second ? max(seconds, sizes) : seconds;
    }
    firsts = splat(largest_lane(firsts));
    seconds = splat(largest_lane(seconds));
    const F32 unit = max(firsts, seconds) * (1 / (127 * kMaxFactor));
    const F32 needed = (is_second ? seconds : firsts) / (127 * unit);
    // Rounded up, but for a margin that keeps an error in the last bit from adding one.
    // In this order, a NaN gives 1, which an integer can hold.
    const F32 lane_factors = max(nearest(needed + 0.499f), splat(1));
    factors[0] = int16_t(lane_factors[0]);
    factors[1] = int16_t(lane_factors[2]);
    total = 0;
    PLANCHA_UNROLL
    for (int span = 0; span < kSpans; ++span) round_span(x, span, unit[0], lane_factors);
  }
#else
  PLANCHA_INLINE void assign(const float* x) {
    total = 0;
    PLANCHA_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      F32 peaks = splat(1e-25f);
      PLANCHA_UNROLL
      for (int i = 0; i < kSpan; i += kLanes)
        peaks = max(peaks, abs(load<F32>(x + span * kSpan + i)));
      round_span(x, span, largest_lane(peaks) * (1.f / 127), splat(1));
    }
  }
#endif

  template <int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const Group* inputs,
                                        const typename Format::Block& block, int group, int row) {
    PLANCHA_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      I32 dots[Tokens][Vectors] = {};
      add_span(dots, inputs, block, group, span, row);
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int first = row + v * kLanes;
        const F32 scales = Format::scale(block, group, span * kSpan / Format::kSpan, first);
        PLANCHA_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const Span& input = inputs[t].spans[span];
          const F32 product = fma(to_float(dots[t][v]), splat(input.scale), splat(input.offset));
          sums[t][v] = fma(product, scales, sums[t][v]);
        }
        if (span == 0) add_minimum<Format>(sums, v, inputs, block, group, row);
      }
    }
  }

 private:
  PLANCHA_INLINE void round_span(const float* x, int span, float unit, F32 lane_factors) {
    const F32 inverses = kPairs ? 1 / (lane_factors * unit) : splat(1 / unit);
    F32 sum = {};  // of integers below 2^24, so exact in any order; it also passes on a NaN
    PLANCHA_UNROLL
    for (int i = span * kSpan; i < (span + 1) * kSpan; i += kLanes) {
      const F32 rounded = nearest(load<F32>(x + i) * inverses);
      store_i8(codes + i, __builtin_convertvector(rounded, I32));
      sum = kPairs ? fma(rounded, lane_factors, sum) : sum + rounded;
    }
    const float span_total = sum_of_lanes(sum) * unit;
    spans[span] = {unit, span_total * -kZero};
    total += span_total;
  }

  template <int Vectors, int Tokens>
  PLANCHA_INLINE static void add_span(I32 (&dots)[Tokens][Vectors], const Group* inputs,
                                      const typename Format::Block& block, int group, int span,
                                      int row) {
    I16 partials[Tokens][Vectors] = {};
    PLANCHA_UNROLL
    for (int done = 1; done <= kSpanSteps; ++done) {
      const int step = span * kSpanSteps + done - 1;
      U32 weights[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        weights[v] = Format::codes(block, group, step, row + v * kLanes) ^ kFlipped * 0x80808080;
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 input = splat_word(inputs[t].codes + 4 * step);
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v)
          add_step(dots[t][v], partials[t][v], weights[v], input, inputs[t].factors, done);
      }
    }
  }

#ifdef PLANCHA_DOT_PAIRS
  // A step adds two products to an int16. With 4-bit codes a whole group fits before widening.
  PLANCHA_INLINE static void add_step(I32& dot, I16& partial, U32 codes, U32 input,
                                      const int16_t* factors, int done) {
    constexpr int kSafeSteps = INT16_MAX / (2 * 127 * Format::kMaxCode);
    partial += dot_pairs(codes, input);
    if (done % kSafeSteps != 0 && done != kSpanSteps) return;
    dot += widen(partial, splat_word(factors));
    partial = I16{};
  }
#else
  PLANCHA_INLINE static void add_step(I32& dot, I16&, U32 codes, U32 input, const int16_t*, int) {
    dot = dot_quads(dot, codes, input);
  }
#endif
};

#ifdef PLANCHA_DOT_PAIRS
// A pair of 8-bit products can overflow an int16, and the ways round that take as many
// instructions as multiplying int16s does. So here signed codes take the finer activations.
template <class Format>
struct Group<Format, Precision::kInt16> {
  static constexpr int kTileSums = kIntTileSums, kTileTokens = kIntTileTokens;

  int16_t codes[kGroup / 4][2][2];  // [step][even or odd column][which of the two]
  float scale;
  float total;  // of the activations as rounded

  PLANCHA_INLINE void assign(const float* x) {
    F32 peaks = splat(1e-25f), sum = {};
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) peaks = max(peaks, abs(load<F32>(x + i)));
    // A whole multiple of 127, so that what is exact as int8 is exact here too.
    const float unit = largest_lane(peaks) * (1.f / (127 * 256));
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const F32 rounded = nearest(load<F32>(x + i) * (1 / unit));
      const I32 whole = __builtin_convertvector(rounded, I32);
      PLANCHA_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        codes[(i + lane) / 4][lane % 2][lane / 2 % 2] = int16_t(whole[lane]);
      sum += rounded;
    }
    total = sum_of_lanes(sum) * unit;
    scale = total == total ? unit : total;  // passes on a NaN
  }

  template <int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const Group* inputs,
                                        const typename Format::Block& block, int group, int row) {
    I32 dots[Tokens][Vectors] = {};
    PLANCHA_UNROLL
    for (int half_step = 0; half_step < kGroup / 2; ++half_step) {
      const int step = half_step / 2, odd = half_step % 2;
      I16 weights[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        weights[v] = I16(Format::codes(block, group, step, row + v * kLanes) << (odd ? 0 : 8)) >> 8;
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const U32 input = splat_word(inputs[t].codes[step][odd]);
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v) dots[t][v] += widen(weights[v], input);
      }
    }
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const F32 scales = Format::scale(block, group, 0, row + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t)
        sums[t][v] = fma(to_float(dots[t][v]) * inputs[t].scale, scales, sums[t][v]);
      add_minimum<Format>(sums, v, inputs, block, group, row);
    }
  }
};
#endif

}  // namespace plancha::PLANCHA_ISA
