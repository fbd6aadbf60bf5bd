// A group of 32 activations as a weight format wants it, and its product with a tile of weights.
// Each output has one chain of float operations, in rising column order, for any tile shape.
//
// Quantised weights take int8 activations. One outlier coarsens all that share its scale, so a
// group has two, which halves the KL divergence. The kinds of integer group differ in which
// columns share a scale, and in how the instruction set applies it.
//
// Layout: a Group is 32 floats, or 32 integer codes and their scales, all of one token.
#pragma once

#include <type_traits>

#include "kernels/formats.h"

namespace plancha::PLANCHA_ISA {

struct FloatGroup {
  static constexpr int kTileSums = kFloatTileSums, kTileTokens = kFloatTileTokens;

  float values[kGroup];

  PLANCHA_INLINE void assign(const float* x) { std::memcpy(values, x, sizeof values); }

  // Meanwhile it fetches FetchedBytes from `upcoming`, a little with each pair of columns.
  template <class Format, int FetchedBytes = 0, int Vectors, int Tokens>
  PLANCHA_INLINE static void accumulate(F32 (&sums)[Tokens][Vectors], const FloatGroup* inputs,
                                        const typename Format::Block& block, int group, int row,
                                        const std::byte* upcoming = nullptr) {
    constexpr int kPairBytes = FetchedBytes / (kGroup / 2);
    PLANCHA_UNROLL_TWICE
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      PLANCHA_UNROLL
      for (int at = 0; at < kPairBytes; at += 64)
        __builtin_prefetch(upcoming + pair * kPairBytes + at, 0, 2);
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

struct IntegerGroup {
  static constexpr int kTileSums = kIntTileSums, kTileTokens = kIntTileTokens;
};

// Some kinds make each scale a whole factor times one unit for the whole row. An integer multiply
// can then apply the factors, and the unit is applied once, at the end.
constexpr float kMaxFactor = 16384;

// NaN if any activation is not finite. As integers, those sort above all others.
inline float unit_of(const float* row, int columns) {
  const auto greater = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 peaks = I32(splat(1e-25f));
  for (int group = 0; group < columns; group += kGroup) {
    I32 sizes = {};
    PLANCHA_UNROLL
    for (int i = 0; i < kGroup; i += kLanes)
      sizes = greater(sizes, I32(abs(load<F32>(row + group + i))));
    peaks = greater(peaks, sizes);
  }
  return largest_lane(F32(peaks)) / (127 * kMaxFactor) + sum_of_lanes(F32(peaks) * 0);
}

// Rounded up, but for a margin that keeps an error in the last bit from adding one.
PLANCHA_INLINE F32 factors_for(F32 peaks, float unit) {
  const F32 factors = nearest(peaks / (127 * unit) + 0.499f);
  return factors > 1 ? factors : splat(1);  // so a NaN gives 1, which an integer can hold
}

// Stores x * inverse, and returns each lane's sum of those. It is exact, and passes on a NaN.
template <int Count>
PLANCHA_INLINE F32 round_to_int8(const float* x, F32 inverse, int8_t* codes) {
  F32 sums = {};
  PLANCHA_UNROLL
  for (int i = 0; i < Count; i += kLanes) {
    const F32 rounded = nearest(load<F32>(x + i) * inverse);
    store_i8(codes + i, __builtin_convertvector(rounded, I32));
    sums += rounded;
  }
  return sums;
}

// Word i has the low halves of lanes 2i and 2i + 1.
struct JoinedHalves {
  uint32_t words[kLanes / 2];
};

PLANCHA_INLINE JoinedHalves join_halves(U32 x) {
  const Halves halves = __builtin_convertvector(x, Halves);
  return load<JoinedHalves>(&halves);
}

// A field that only some formats need.
template <bool Needed, class Value>
struct Optional {};
template <class Value>
struct Optional<true, Value> {
  Value value;
};

// The sum of the activations that each minimum covers, as they were rounded.
template <class Coding>
using Totals = Optional<HasMinimum<Coding>, float[kGroup / Coding::kSpan]>;

template <class Format, int Vectors, int Tokens>
PLANCHA_INLINE void add_minimums(F32 (&sums)[Tokens][Vectors], const auto* inputs,
                                 const typename Format::Block& block, int group, int row) {
  if constexpr (HasMinimum<Format>) {
    PLANCHA_UNROLL
    for (int span = 0; span < kGroup / Format::kSpan; ++span) {
      F32 minimums[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        minimums[v] = Format::minimum(block, group, span, row + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const F32 total = splat(inputs[t].totals.value[span]);
        PLANCHA_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[t][v] = fma(minimums[v], total, sums[t][v]);
      }
    }
  }
}

}  // namespace plancha::PLANCHA_ISA
