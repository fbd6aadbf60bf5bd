// With VNNI, the two scales of a group would cost four float multiplies beside its eight integer
// ones, and all of them compete for the same pipes. For small codes this needs only two.
//
// Each scale is a whole factor times one unit for the whole row, and the unit is applied once, at
// the end. The two sums of 16 columns are gathered in the two halves of a lane, and a single
// multiply then applies both factors and adds them.
//
// Layout: a Group is 32 int8 codes, two starting sums, two factors and the row's unit.
#pragma once

#include "kernels/groups.h"

#ifdef PLANCHA_VNNI
namespace plancha::PLANCHA_ISA {

template <class Format>
struct Group<Format, Precision::kInt8Halves> {
  static constexpr int kTileSums = kIntTileSums, kTileTokens = kIntTileTokens;
  static constexpr int kSpan = kGroup / 2;
  // Codes count from here, which keeps a span's sum within an int16. Formats that count from a
  // minimum are left out: moving theirs to a centre would cancel digits.
  static constexpr int kCentre = Format::kZero;
  static_assert(larger(kCentre, Format::kMaxCode - kCentre) * kSpan * 127 <= INT16_MAX);
  static constexpr float kMaxFactor = 16384;

  int8_t codes[kGroup];
  // What the halves start from: the centre's share, and 32768, so that neither borrows from the
  // other. The low half is the first span's, until the lane is rotated.
  uint16_t starts[2];
  int16_t factors[2];  // the second span's, then the first's
  float unit;

  // Writes a row's groups `stride` apart. The scales of kLanes spans are worked out together.
  static void assign_row(const float* row, int columns, Group* out, int stride) {
    const float unit = unit_of(row, columns);
    const int spans = columns / kSpan;
    for (int first = 0; first < spans; first += kLanes) {
      // Past the row's end, its last span is done again.
      const auto span_at = [&](int lane) { return smaller(first + lane, spans - 1); };
      const F32 peaks = fold_each(
          [&](int lane) __attribute__((always_inline)) {
            const float* x = row + span_at(lane) * kSpan;
            return max(abs(load<F32>(x)), abs(load<F32>(x + kSpan - kLanes)));
          },
          [](F32 a, F32 b) { return max(a, b); });
      // Rounded up, but for a margin that keeps an error in the last bit from adding one.
      const F32 factors = max(nearest(peaks / (127 * unit) + 0.499f), splat(1));
      const F32 inverses = 1 / (factors * unit);
      const F32 sums = fold_each(
          [&](int lane) __attribute__((always_inline)) {
            const int span = span_at(lane);
            F32 sum = {};
            PLANCHA_UNROLL
            for (int i = 0; i < kSpan; i += kLanes) {
              const F32 rounded = nearest(load<F32>(row + span * kSpan + i) * inverses[lane]);
              store_i8(out[span / 2 * stride].codes + span % 2 * kSpan + i,
                       __builtin_convertvector(rounded, I32));
              sum += rounded;
            }
            return sum;
          },
          [](F32 a, F32 b) { return a + b; });

      const U32 starts = 32768 - kCentre * U32(__builtin_convertvector(sums, I32));
      const I32 whole_factors = __builtin_convertvector(factors, I32);
      for (int lane = 0; lane < smaller(kLanes, spans - first); lane += 2) {
        Group& group = out[(first + lane) / 2 * stride];
        store(group.starts, starts[lane] | starts[lane + 1] << 16);
        store(group.factors, whole_factors[lane + 1] | whole_factors[lane] << 16);
        group.unit = unit;
      }
    }
  }

  template <int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const Group* inputs,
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
          if (step == 0) dot = splat_word(inputs[t].starts);
          if (step == kSpan / 4) dot = dot << 16 | dot >> 16;
          dot = U32(dot_quads(I32(dot), weights[v], input));
        }
      }
    }
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int first = row + v * kLanes;
      const F32 scales = Format::scale(block, group, 0, first);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const I32 product = widen(I16(dots[t][v] ^ 0x80008000), splat_word(inputs[t].factors));
        sums[t][v] = fma(to_float(product), scales, sums[t][v]);
      }
    }
  }

 private:
  // NaN if any activation is not finite. As integers, those sort above all others.
  static float unit_of(const float* row, int columns) {
    I32 peaks = I32(splat(1e-25f));
    for (int i = 0; i < columns; i += kLanes) {
      const I32 sizes = I32(abs(load<F32>(row + i)));
      peaks = sizes > peaks ? sizes : peaks;
    }
    return largest_lane(F32(peaks)) / (127 * kMaxFactor) + sum_of_lanes(F32(peaks) * 0);
  }
};

}  // namespace plancha::PLANCHA_ISA
#endif
