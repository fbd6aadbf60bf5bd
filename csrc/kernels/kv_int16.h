// Keys and values as int16s, with a scale for each token and head. Queries and weights are rounded
// to int16 too, so one instruction multiplies two in each lane, and the sums are exact.
//
// Layout of a slab:
//   keys    [token] scales, then [dim / 2][token][dim % 2]
//   values  [token] scales, then [dim / 32][token % 16][dim % 32][token / 16]
#pragma once

#include "kernels/kv_parts.h"

namespace plancha::PLANCHA_ISA {

// An int32 sums this many products, and then joins a float. Longer runs would need coarser factors.
constexpr int kDimRun = 32, kTokenRun = 64;

PLANCHA_INLINE void round_dims(const Head& head, Range dims, float unit, void* out) {
  for (int dim = dims.begin; dim < dims.end; dim += kLanes)
    store_int16(static_cast<std::byte*>(out) + 2 * dim, head.at(dim), 1 / unit);
}

// Hands out the upcoming slabs' parts in the order of memory, whatever order they are read in.
class Upcoming {
 public:
  Upcoming(const Tile& tile, int part) : tile_(tile), part_(part), at_(tile.values_at) {}

  PLANCHA_INLINE const std::byte* take(int bytes) {
    if (at_ == tile_.values_at) {
      start_ = tile_.upcoming(part_++), at_ = kHeaderBytes;
      prefetch_lines(start_, kHeaderBytes);
    }
    at_ += bytes;
    return start_ + at_ - bytes;
  }

 private:
  const Tile& tile_;
  const std::byte* start_ = nullptr;
  int part_, at_;
};

// Adds `pairs` products to each sum: of a line of words from `from` and each row's next factors.
// It fetches as many bytes from `upcoming`.
template <int Count, int Vectors, int Size>
PLANCHA_INLINE void add_lines(PairSums (&sums)[Count][Vectors], const std::byte* from,
                              Upcoming& upcoming, const uint32_t (&factors)[Count][Size], int first,
                              int pairs) {
  constexpr int kBytes = Vectors * sizeof(I16);
  static_assert(kDimRun == kPageTokens);  // so that every call has the same share of a part
  const std::byte* next = upcoming.take(kDimRun / 2 * kBytes);
  for (int pair = 0; pair < pairs; ++pair) {
    prefetch_lines(next + pair * kBytes, kBytes);
    I16 codes[Vectors];
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v)
      codes[v] = load<I16>(from + pair * kHeaderBytes + v * sizeof(I16));
    add_products(sums, codes, factors, first + pair);
  }
}

template <int Count, int Vectors, int Runs>
PLANCHA_INLINE void end_run(F32 (&totals)[Count][Vectors], const PairSums (&sums)[Count][Vectors],
                            const float (&units)[Count][Runs], int run) {
  PLANCHA_UNROLL
  for (int i = 0; i < Count * Vectors; ++i) {
    const int row = i / Vectors, v = i % Vectors;
    totals[row][v] = fma(to_float(total_of(sums[row][v])), splat(units[row][run]), totals[row][v]);
  }
}

struct Int16Keys {
  static constexpr int kTileRows = kPairTileTokens;

  static int token_bytes(int dims) { return 4 + 2 * padded(dims); }

  static void encode(const Head& key, std::byte* token) {
    float unit = 0;
    for (int dim = 0; dim < key.dims; dim += kDimRun) {
      const float own = unit_of(key, dim);
      unit = own > unit ? own : unit;
    }
    store(token, unit + key.spoil());
    round_dims(key, {0, padded(key.dims)}, unit, token + 4);
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    for (int word = 0; word <= padded(dims) / 2; ++word) visit(word * kHeaderBytes + 4 * slot, 4);
  }

  template <int Count>
  [[gnu::noinline]] static void score(const Tile& tile) {
    constexpr int kVectors = tile_vectors(kPairTileSums, Count);
    const int dims = tile.segment.head_dim;
    alignas(64) uint32_t factors[Count][kMaxHeadDim / 2];
    float units[Count][kMaxHeadDim / kDimRun];
    for (int row = 0; row < Count; ++row) {
      const Head query(tile.queries[row].vector, dims);
      for (int dim = 0; dim < dims; dim += kDimRun) {
        const float unit = unit_of(query, dim);
        units[row][dim / kDimRun] = unit * tile.segment.scale;
        round_dims(query, {dim, dim + kDimRun}, unit, factors[row]);
      }
    }

    ScratchRow* scores = tile.scores;
    Upcoming upcoming(tile, 0);
    for (int page = tile.pages.begin; page < tile.pages.end; ++page) {
      const std::byte* part = tile.keys(page);
      for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
        F32 totals[Count][kVectors] = {};
        for (int dim = 0; dim < dims; dim += kDimRun) {
          PairSums sums[Count][kVectors] = {};
          const int at = (1 + dim / 2) * kHeaderBytes + 4 * lane;
          add_lines(sums, part + at, upcoming, factors, dim / 2, kDimRun / 2);
          end_run(totals, sums, units, dim / kDimRun);
        }
        PLANCHA_UNROLL
        for (int i = 0; i < Count * kVectors; ++i) {
          const int row = i / kVectors, key = lane + i % kVectors * kLanes;
          store(&scores[row][page * kPageTokens + key],
                totals[row][i % kVectors] * load<F32>(part + 4 * key));
        }
      }
    }
  }

 private:
  // By Cauchy and Schwarz, the product of two runs of this length fits an int32,
  // even after rounding has added up to 3 to each.
  static constexpr float kLongest = 46330;

  PLANCHA_INLINE static float unit_of(const Head& head, int first) {
    F32 peaks = splat(1e-25f);
    PLANCHA_UNROLL
    for (int i = 0; i < kDimRun; i += kLanes) peaks = max(peaks, abs(head.at(first + i)));
    const float peak = largest_lane(peaks), inverse = 1 / peak;
    const float length = __builtin_sqrtf(sum_of(kDimRun, [&](int i) {
      const F32 x = head.at(first + i) * inverse;
      return x * x;
    }));
    // In this order, it passes on a NaN.
    return peak * (length < kLongest / kLargestInt16 ? 1 / kLargestInt16 : length * (1 / kLongest));
  }
};

struct Int16Values {
  static int token_bytes(int dims) { return 4 + 2 * padded(dims); }

  static void encode(const Head& value, std::byte* token) {
    const float unit = value.peak() / kLargestCode;
    store(token, unit);
    round_dims(value, {0, padded(value.dims)}, unit, token + 4);
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    visit(4 * slot, 4);
    for (int dim = 0; dim < dims; dim += kPanel) {
      PLANCHA_UNROLL
      for (int i = 0; i < kPanel; ++i)
        visit(lines_at(dim) + slot % kLines * kHeaderBytes + 4 * i + slot / kLines * 2, 2);
    }
  }

  template <int Count>
  [[gnu::noinline]] static void weigh(const Tile& tile) {
    constexpr int kVectors = tile_vectors(kPairTileSums, Count);
    alignas(64) uint32_t factors[Count][kSegmentTokens / 2];
    float units[Count][kRuns];
    round_weights(tile, Count, factors, units);

    Upcoming upcoming(tile, tile.pages.end - tile.pages.begin);
    for (int dim = tile.segment.dims.begin; dim < tile.segment.dims.end; dim += kVectors * kLanes) {
      F32 totals[Count][kVectors] = {};
      const int at = lines_at(dim / kPanel * kPanel) + dim % kPanel * 4;
      for (int page = tile.pages.begin; page < tile.pages.end;) {
        PairSums sums[Count][kVectors] = {};
        for (const int end = end_of_run(tile, page); page < end; ++page)
          add_lines(sums, tile.values(page) + at, upcoming, factors, page * kLines,
                    smaller(kLines, tile.end_key - page * kPageTokens));
        end_run(totals, sums, units, (page - 1) / kRunPages);
      }
      PLANCHA_UNROLL
      for (int i = 0; i < Count * kVectors; ++i)
        store(tile.queries[i / kVectors].summary + dim + i % kVectors * kLanes,
              totals[i / kVectors][i % kVectors]);
    }
  }

 private:
  // A sum stays within an int32 if a run's factors add up to the total, and half a unit more each.
  // Values give up a bit to the factors, which makes their two errors alike.
  static constexpr float kLargestCode = 16383, kLargestTotal = 131000;

  static constexpr int kRunPages = kTokenRun / kPageTokens, kRuns = kSegmentPages / kRunPages;
  static constexpr int kLines = kPageTokens / 2;

  static int lines_at(int dim) { return kHeaderBytes + 2 * dim * kPageTokens; }

  // Runs start at fixed places, whichever pages the tile's other rows need.
  static int end_of_run(const Tile& tile, int page) {
    return smaller((page / kRunPages + 1) * kRunPages, tile.pages.end);
  }

  // A factor is a weight times its value's scale. Each run of each row has a unit.
  [[gnu::noinline]] static void round_weights(const Tile& tile, int rows,
                                              uint32_t (*pairs)[kSegmentTokens / 2],
                                              float (*units)[kRuns]) {
    constexpr int kMost = ceil_div(kPairTileTokens * kRuns, kLanes) * kLanes;
    alignas(64) float scaled[kPairTileTokens][kSegmentTokens], found[kMost], inverses[kMost];
    F32 peaks[kMost], totals[kMost];
    for (int i = 0; i < ceil_div(rows * kRuns, kLanes) * kLanes; ++i) peaks[i] = totals[i] = F32{};
    for (int page = tile.pages.begin; page < tile.pages.end; page = end_of_run(tile, page)) {
      const int first = page * kPageTokens, count = (end_of_run(tile, page) - page) * kPageTokens;
      alignas(64) float scales[kTokenRun];
      for (int i = 0; i < count; i += kPageTokens)
        std::memcpy(scales + i, tile.values(page + i / kPageTokens), kHeaderBytes);
      for (int row = 0; row < rows; ++row) {
        const int run = row * kRuns + page / kRunPages;
        F32 peak = {};
        totals[run] = partial_sums(count, [&](int i) __attribute__((always_inline)) {
          const F32 factors =
              weighted(load<F32>(&tile.scores[row][first + i]), load<F32>(scales + i));
          store(&scaled[row][first + i], factors);
          peak = max(peak, factors);
          return factors;
        });
        peaks[run] = peak;
      }
    }
    for (int first = 0; first < rows * kRuns; first += kLanes) {
      const F32 peak = fold_each([&](int i) { return peaks[first + i]; },
                                 [](F32 a, F32 b) { return max(a, b); });
      const F32 total =
          fold_each([&](int i) { return totals[first + i]; }, [](F32 a, F32 b) { return a + b; });
      // In this order, it passes on a NaN.
      const F32 unit =
          max(max(peak * (1 / kLargestInt16), splat(1e-35f)), total * (1 / kLargestTotal));
      store(found + first, unit);
      store(inverses + first, 1 / unit);
    }
    std::memcpy(units, found, rows * sizeof *units);
    for (int row = 0; row < rows; ++row) {
      for (int page = tile.pages.begin; page < tile.pages.end; ++page) {
        const float inverse = inverses[row * kRuns + page / kRunPages];
        const float* own = &scaled[row][page * kPageTokens];
        PLANCHA_UNROLL
        for (int i = 0; i < kLines; i += kLanes)
          store(&pairs[row][page * kLines + i], low_halves(load<F32>(own + i), inverse) |
                                                    low_halves(load<F32>(own + kLines + i), inverse)
                                                        << 16);
      }
    }
  }
};

}  // namespace plancha::PLANCHA_ISA
