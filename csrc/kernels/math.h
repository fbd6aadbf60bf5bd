// Vector maths whose results do not depend on the number of lanes.
//
// Layout: arrays are floats, padded to a multiple of kPanel. A sum has a chain for each of those.
#pragma once

#include <utility>

#include "kernels/api.h"

namespace plancha::PLANCHA_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kPanelVectors = kPanel / kLanes;

// Not std::min: the linker keeps one copy of a library template for all instruction sets.
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

// Adding this rounds to the nearest integer, and leaves it in the float's low bits.
constexpr float kRounder = 0x1.8p23f;

PLANCHA_INLINE F32 nearest(F32 x) { return x + kRounder - kRounder; }
PLANCHA_INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7fffffff); }

// For x up to 88, within about two units in the last place. Exactly 1 at 0 and 0 below -87.
PLANCHA_INLINE F32 exp(F32 x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const F32 rounded = fma(x, splat(kLog2E), splat(kRounder));
  const F32 twos = rounded - kRounder;
  const F32 rest = fma(twos, splat(-kLn2Low), fma(twos, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  F32 series = splat(1.f / 720);
  PLANCHA_UNROLL
  for (float term : kTaylor) series = fma(series, rest, splat(term));
  return x < -87.f ? F32{} : F32(U32(series) + (U32(rounded) << 23));
}

PLANCHA_INLINE F32 sigmoid(F32 x) { return 1.f / (1.f + exp(min(splat(88.f), -x))); }

PLANCHA_INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

// Replaces the lanes from `count` on.
PLANCHA_INLINE F32 keep_first(F32 x, int count, float filler) {
  return lane_numbers() < count ? x : splat(filler);
}

// Reads no further than `count` floats, and gives zeros for the rest.
PLANCHA_INLINE F32 load_first(const float* x, int count) {
  if (count >= kLanes) return load<F32>(x);
  F32 values = {};
  for (int lane = 0; lane < count; ++lane) values[lane] = x[lane];
  return values;
}

PLANCHA_INLINE void store_first(float* to, F32 x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

template <size_t Run, size_t... Lane>
PLANCHA_INLINE U32 blend(U32 a, U32 b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, (Lane & Run ? kLanes + Lane : Lane)...);
}

// A word of the table for each lane. A gather instruction takes longer, on some CPUs many times.
template <int Lanes = kLanes>
PLANCHA_INLINE U32 gather(const uint32_t* table, const auto* indices) {
  if constexpr (Lanes == 1) {
    return splat_word(table + indices[0]);
  } else {
    const U32 low = gather<Lanes / 2>(table, indices);
    const U32 high = gather<Lanes / 2>(table, indices + Lanes / 2);
    return blend<Lanes / 2>(low, high, std::make_index_sequence<kLanes>());
  }
}

template <int Lanes>
struct Halved {
  typedef float Half __attribute__((vector_size(2 * Lanes)));
  Half low, high;
};

// Combines the upper half of the lanes with the lower until one is left.
template <int Lanes = kLanes, class Vector, class Combine>
PLANCHA_INLINE float fold(Vector x, Combine combine) {
  if constexpr (Lanes == 2) {
    return combine(x[0], x[1]);
  } else {
    const auto halves = load<Halved<Lanes>>(&x);
    return fold<Lanes / 2>(combine(halves.low, halves.high), combine);
  }
}

PLANCHA_INLINE float largest_lane(F32 x) {
  return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

PLANCHA_INLINE float sum_of_lanes(F32 x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

// Of each run of 2 * Width lanes, in `a` and then in `b`, the lower half or the upper.
template <size_t Width, size_t Upper, size_t... Lane>
PLANCHA_INLINE F32 half_runs(F32 a, F32 b, std::index_sequence<Lane...>) {
  return __builtin_shufflevector(a, b, ((Lane / Width * 2 + Upper) * Width + Lane % Width)...);
}

// Lane i of the result combines all the lanes of vector(i), in the order that `fold` does. It takes
// far fewer steps than kLanes separate folds do.
template <int Count = kLanes, class Source, class Combine>
PLANCHA_INLINE F32 fold_each(Source vector, Combine combine, int first = 0) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    const F32 a = fold_each<Count / 2>(vector, combine, first);
    const F32 b = fold_each<Count / 2>(vector, combine, first + Count / 2);
    constexpr auto kAll = std::make_index_sequence<kLanes>();
    return combine(half_runs<kLanes / Count, 0>(a, b, kAll),
                   half_runs<kLanes / Count, 1>(a, b, kAll));
  }
}

// Sums term(i) for i = 0, kLanes, ... below padded(count): in 32 chains, then by halves, until
// they fit one vector.
template <class Term>
PLANCHA_INLINE F32 partial_sums(int count, Term term) {
  F32 chains[kPanelVectors] = {};
  for (int i = 0; i < count; i += kPanel) {
    PLANCHA_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) chains[v] += term(i + v * kLanes);
  }
  PLANCHA_UNROLL
  for (int half = kPanelVectors / 2; half > 0; half /= 2) {
    PLANCHA_UNROLL
    for (int v = 0; v < half; ++v) chains[v] += chains[v + half];
  }
  return chains[0];
}

template <class Term>
PLANCHA_INLINE float sum_of(int count, Term term) {
  return sum_of_lanes(partial_sums(count, term));
}

// The most vectors, dividing a panel evenly, that a tile of `tokens` can sum at once.
constexpr int tile_vectors(int sums, int tokens) {
  int vectors = kPanelVectors;
  while (vectors * tokens > sums) vectors /= 2;
  return vectors;
}

// Calls body.operator()<count>(), so that a tile's loops unroll into registers.
template <int Most, class Body>
PLANCHA_INLINE void with_constant(int count, Body body) {
  if (count == Most) return body.template operator()<Most>();
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

PLANCHA_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace plancha::PLANCHA_ISA
