// What the KV formats are made of. A slab has a part for keys and then one for values. Each has:
//
//   token_bytes(dims)            the size of one token's share
//   encode(head, token)          writes that share as one run
//   pieces(dims, slot, visit)    calls visit(offset, size) for each place that the run goes to
//   score<Count>(tile)           for keys: fills in the scores of the tile's pages
//   weigh<Count>(tile)           for values: writes each query's sum of them, by its weights
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

constexpr int kLineBytes = 64;
// A float for each of a page's tokens.
constexpr int kHeaderBytes = 4 * kPageTokens;

// The extra line keeps a tile's rows out of each other's cache sets.
using ScratchRow = float[kSegmentTokens + 16];

// A few queries, and the pages of a segment that any of them sees.
struct Tile {
  const Segment& segment;
  const Query* queries;
  ScratchRow* scores;  // and later the weights
  Range pages;
  int end_key;
  int values_at;

  const std::byte* keys(int page) const { return segment.slabs[page]; }
  const std::byte* values(int page) const { return segment.slabs[page] + values_at; }
  // For each part that is read, one of an upcoming slab is fetched, in the order of memory.
  const std::byte* after_keys(int page) const { return upcoming(page - pages.begin); }
  const std::byte* after_values(int page) const {
    return upcoming(pages.end + page - 2 * pages.begin);
  }
  const std::byte* upcoming(int part) const {
    return segment.upcoming[part / 2] + part % 2 * values_at;
  }
};

// A query, key or value, padded with zeros.
struct Head {
  Head(const float* x, int count) : dims(count) {
    for (int dim = 0; dim < padded(dims); dim += kLanes)
      store(values + dim, load_first(x + dim, dims - dim));
  }

  F32 at(int dim) const { return load<F32>(values + dim); }

  // NaN if anything is not finite, and otherwise zero.
  float spoil() const {
    F32 zeros = {};
    for (int dim = 0; dim < dims; dim += kLanes) zeros += at(dim) * 0;
    return sum_of_lanes(zeros);
  }

  float peak() const {
    F32 peaks = splat(1e-25f);
    for (int dim = 0; dim < dims; dim += kLanes) peaks = max(peaks, abs(at(dim)));
    return largest_lane(peaks) + spoil();
  }

  alignas(64) float values[kMaxHeadDim];
  int dims;
};

// Rounds to the nearest int16, in the low half of each lane.
PLANCHA_INLINE U32 low_halves(F32 x, float factor) {
  return U32(fma(x, splat(factor), splat(kRounder))) & 0xffff;
}

// A unit short of the limit, for errors in the last bit of a scale.
constexpr float kLargestInt16 = 32766;

// Stores x * factor, rounded, as consecutive int16s.
PLANCHA_INLINE void store_int16(void* to, F32 x, float factor) {
  store(to, __builtin_convertvector(U32(fma(x, splat(factor), splat(kRounder))), Halves));
}

// sums[row][v] += the two int16s in each lane of codes[v], times the pair at factors[row][at].
template <int Count, int Vectors, int Size>
PLANCHA_INLINE void add_products(PairSums (&sums)[Count][Vectors], const I16 (&codes)[Vectors],
                                 const uint32_t (&factors)[Count][Size], int at) {
  PLANCHA_UNROLL
  for (int row = 0; row < Count; ++row) {
    const U32 pair = splat_word(&factors[row][at]);
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[row][v] = add_pair(sums[row][v], codes[v], pair);
  }
}

// A slot that has no weight may hold a stale NaN.
PLANCHA_INLINE F32 weighted(F32 weights, F32 x) { return weights == 0 ? weights : weights * x; }

PLANCHA_INLINE void prefetch_lines(const std::byte* first, int size) {
  PLANCHA_UNROLL
  for (int at = 0; at < size; at += kLineBytes) prefetch(first + at);
}

template <class Keys, class Values, bool HasCentroids, class Visit>
PLANCHA_INLINE void for_each_piece(int dims, int slot, Visit visit) {
  int part = 0;
  const auto within = [&](int at, int size)
                          __attribute__((always_inline)) { visit(part + at, size); };
  Keys::pieces(dims, slot, within);
  part += Keys::token_bytes(dims) * kPageTokens;
  Values::pieces(dims, slot, within);
  part += Values::token_bytes(dims) * kPageTokens;
  if constexpr (HasCentroids) within(slot, 1), within(kPageTokens + slot, 1);
}

// For keys that are only scored.
struct NoValues {
  static int token_bytes(int) { return 0; }
  static void encode(const Head&, std::byte*) {}
  static void pieces(int, int, auto) {}
  template <int>
  static void weigh(const Tile&) {}
};

}  // namespace plancha::PLANCHA_ISA
