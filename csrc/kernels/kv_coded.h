// Keys and values as codes of 8 or 4 bits: x = minimum + scale * code, for each token and head.
//
// They are never decoded. Queries and weights are rounded to int16 instead, and one instruction
// multiplies two codes in each lane, which is twice what floats allow. The sums are exact.
//
// Layout of a slab:
//   keys    [token] scales, [token] minimums, then 32-bit words as [word][token]
//   values  [token] scales, [token] minimums, then words as [dim / 32][token % 8][word]
#pragma once

#include "kernels/kv_parts.h"

namespace plancha::PLANCHA_ISA {

// Two thirds of the int16 cache's, as unpacking takes registers.
constexpr int kCodedTileSums = kPairTileSums * 2 / 3, kCodedTileRows = kPairTileTokens * 2 / 3;

// So that 256 products with 8-bit codes fit an int32.
constexpr float kLargestFactor = 32767;

// Writes the scale and the minimum to the token. The codes of padding are zero.
template <int Bits>
void quantise(const Head& head, std::byte* token, int32_t (&codes)[kMaxHeadDim]) {
  constexpr int kLargest = (1 << Bits) - 1;
  F32 highs = splat(head.values[0]), lows = highs;
  for (int dim = 0; dim < head.dims; dim += kLanes) {
    const F32 x = keep_first(head.at(dim), head.dims - dim, head.values[0]);
    highs = max(highs, x), lows = min(lows, x);
  }
  const float minimum = -largest_lane(-lows), range = largest_lane(highs) - minimum;
  const float scale = (range > 1e-8f ? range : 1e-8f) / kLargest + head.spoil();
  store(token, scale);
  store(token + 4, minimum);
  for (int dim = 0; dim < padded(head.dims); dim += kLanes) {
    const F32 steps = keep_first((head.at(dim) - minimum) / scale, head.dims - dim, 0);
    store(codes + dim, U32(steps + kRounder) & kLargest);
  }
}

// As add_products, for the codes at `shift(v)` within the halves of each lane of words[v].
template <int Bits, int Count, int Vectors, int Size>
PLANCHA_INLINE void add_pairs(PairSums (&sums)[Count][Vectors], const U32 (&words)[Vectors],
                              auto shift, const uint32_t (&factors)[Count][Size], int at) {
  constexpr uint16_t kMask = (1 << Bits) - 1;
  I16 codes[Vectors];
  PLANCHA_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const U16 shifted = U16(words[v]) >> shift(v);
    codes[v] = I16(shift(v) + Bits == 16 ? shifted : shifted & kMask);
  }
  add_products(sums, codes, factors, at);
}

// A word has a few consecutive dimensions: the even ones in its low half, and the odd ones in its
// high half.
template <int Bits>
struct CodedKeys {
  static constexpr int kTileRows = kCodedTileRows;
  static constexpr int kPairs = 16 / Bits;  // in a word

  static int words_of(int dims) { return ceil_div(dims, 2 * kPairs); }
  static int token_bytes(int dims) { return 8 + 4 * words_of(dims); }

  static void encode(const Head& key, std::byte* token) {
    alignas(64) int32_t codes[kMaxHeadDim];
    quantise<Bits>(key, token, codes);
    for (int word = 0; word < words_of(key.dims); ++word) {
      uint32_t bits = 0;
      PLANCHA_UNROLL
      for (int i = 0; i < 2 * kPairs; ++i)
        bits |= uint32_t(codes[word * 2 * kPairs + i]) << (i / 2 * Bits + i % 2 * 16);
      store(token + 8 + 4 * word, bits);
    }
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    for (int word = 0; word < 2 + words_of(dims); ++word) visit(word * kHeaderBytes + 4 * slot, 4);
  }

  template <int Count>
  [[gnu::noinline]] static void score(const Tile& tile) {
    constexpr int kVectors = tile_vectors(kCodedTileSums, Count);
    const int dims = tile.segment.head_dim, word_count = words_of(dims);
    alignas(64) uint32_t factors[Count][kMaxHeadDim / 2];
    float units[Count], totals[Count];
    for (int row = 0; row < Count; ++row) {
      const Head query(tile.queries[row].vector, dims);
      const float unit = query.peak() / kLargestFactor;
      units[row] = unit * tile.segment.scale;
      totals[row] = round_query(query, 1 / unit, factors[row]);
    }

    ScratchRow* scores = tile.scores;
    for (int page = tile.pages.begin; page < tile.pages.end; ++page) {
      const std::byte *part = tile.keys(page), *upcoming = tile.after_keys(page);
      prefetch_lines(upcoming, 2 * kHeaderBytes);
      for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
        PairSums sums[Count][kVectors] = {};
        for (int word = 0; word < word_count; ++word) {
          const int at = (2 + word) * kHeaderBytes + 4 * lane;
          prefetch_lines(upcoming + at, kVectors * sizeof(U32));
          U32 words[kVectors];
          PLANCHA_UNROLL
          for (int v = 0; v < kVectors; ++v) words[v] = load<U32>(part + at + v * sizeof(U32));
          PLANCHA_UNROLL
          for (int pair = 0; pair < kPairs; ++pair)
            add_pairs<Bits>(
                sums, words, [=](int) { return pair * Bits; }, factors, word * kPairs + pair);
        }
        PLANCHA_UNROLL
        for (int i = 0; i < Count * kVectors; ++i) {
          const int row = i / kVectors, key = lane + i % kVectors * kLanes;
          const F32 base = load<F32>(part + kHeaderBytes + 4 * key) * totals[row];
          store(&scores[row][page * kPageTokens + key],
                fma(to_float(total_of(sums[row][i % kVectors])), load<F32>(part + 4 * key), base) *
                    units[row]);
        }
      }
    }
  }

 private:
  // Returns their sum, which is exact.
  static float round_query(const Head& query, float factor, uint32_t* pairs) {
    F32 totals = {};
    for (int dim = 0; dim < padded(query.dims); dim += kLanes) {
      const F32 rounded = nearest(query.at(dim) * factor);
      store_int16(pairs + dim / 2, rounded, 1);
      totals += rounded;
    }
    return sum_of_lanes(totals);
  }
};

// The bytes of a word belong to tokens 0, 8, 16 and 24, so that threads which store tokens never
// share a byte. A byte has one of the 32 dimensions, or two that are 16 apart.
template <int Bits>
struct CodedValues {
  static constexpr int kWords = kPanel * Bits / 8, kRows = kPageTokens / 4;
  // Codes count from here, so that rounding a weight errs by a share of the value, not of its code.
  static constexpr int kCentre = 1 << (Bits - 1);

  static int token_bytes(int dims) { return 8 + padded(dims) * Bits / 8; }

  static void encode(const Head& value, std::byte* token) {
    alignas(64) int32_t codes[kMaxHeadDim];
    quantise<Bits>(value, token, codes);
    for (int dim = 0; dim < value.dims; dim += kPanel)
      for (int i = 0; i < kWords; ++i)
        token[8 + dim * Bits / 8 + i] =
            std::byte(codes[dim + i] | (Bits == 4 ? codes[dim + kWords + i] << 4 : 0));
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    visit(4 * slot, 4);
    visit(kHeaderBytes + 4 * slot, 4);
    for (int dim = 0; dim < dims; dim += kPanel) {
      PLANCHA_UNROLL
      for (int i = 0; i < kWords; ++i) visit(row_at(dim, slot % kRows) + 4 * i + slot / kRows, 1);
    }
  }

  template <int Count>
  [[gnu::noinline]] static void weigh(const Tile& tile) {
    constexpr int kVectors = tile_vectors(kCodedTileSums, Count);
    alignas(64) uint32_t factors[Count][kSegmentTokens / 2];
    Rounding roundings[Count];
    for (int row = 0; row < Count; ++row) roundings[row] = round_weights(tile, row, factors[row]);

    for (int dim = tile.segment.dims.begin; dim < tile.segment.dims.end; dim += kPanel) {
      PLANCHA_UNROLL
      for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
        PairSums sums[Count][kVectors] = {};
        for (int page = tile.pages.begin; page < tile.pages.end; ++page)
          add_page(sums, tile, page, dim, lane, factors);
        PLANCHA_UNROLL
        for (int i = 0; i < Count * kVectors; ++i) {
          const auto [unit, base, total] = roundings[i / kVectors];
          const U32 centred = U32(total_of(sums[i / kVectors][i % kVectors])) - kCentre * total;
          store(tile.queries[i / kVectors].summary + dim + lane + i % kVectors * kLanes,
                fma(to_float(I32(centred)), splat(unit), splat(base)));
        }
      }
    }
  }

 private:
  struct Rounding {
    float unit;      // of the factors
    float base;      // the result if every code were at the centre
    uint32_t total;  // of the factors
  };

  static int row_at(int dim, int row) {
    return 2 * kHeaderBytes + (dim / kPanel * kRows + row) * 4 * kWords;
  }

  // A factor is a weight times its value's scale. A pair has those of tokens 16 apart.
  static Rounding round_weights(const Tile& tile, int row, uint32_t* pairs) {
    constexpr int kHalf = kPageTokens / 2;
    const int first = tile.pages.begin * kPageTokens, end = tile.pages.end * kPageTokens;
    alignas(64) float scaled[kSegmentTokens];
    F32 peaks = splat(1e-30f);
    const float base = sum_of(end - first, [&](int i) __attribute__((always_inline)) {
      const unsigned key = first + i;
      const std::byte* header = tile.values(key / kPageTokens) + 4 * (key % kPageTokens);
      const F32 weights = load<F32>(&tile.scores[row][key]), scales = load<F32>(header);
      const F32 factors = weighted(weights, scales);
      store(scaled + key, factors);
      peaks = max(peaks, factors);
      return weighted(weights, fma(scales, splat(kCentre), load<F32>(header + kHeaderBytes)));
    });

    const float unit = largest_lane(peaks) / kLargestFactor, inverse = 1 / unit;
    U32 totals = {};
    for (int key = first; key < end; key += kPageTokens) {
      PLANCHA_UNROLL
      for (int i = 0; i < kHalf; i += kLanes) {
        // The mask matters only for a NaN, which the base passes on.
        const U32 low = low_halves(load<F32>(scaled + key + i), inverse) & 0x7fff;
        const U32 high = low_halves(load<F32>(scaled + key + kHalf + i), inverse) & 0x7fff;
        store(pairs + key / 2 + i, low | high << 16);
        totals += low + high;
      }
    }
    return {unit, base, uint32_t(sum_of_lanes(to_float(I32(totals))))};
  }

  template <int Count, int Vectors>
  PLANCHA_INLINE static void add_page(PairSums (&sums)[Count][Vectors], const Tile& tile, int page,
                                      int dim, int lane,
                                      const uint32_t (&factors)[Count][kSegmentTokens / 2]) {
    const std::byte *part = tile.values(page), *upcoming = tile.after_values(page);
    if (dim + lane == 0) prefetch_lines(upcoming, 2 * kHeaderBytes);
    for (int row = 0; row < kRows; ++row) {
      const int at = row_at(dim, row);
      if (lane < kWords)
        prefetch_lines(upcoming + at + 4 * lane, 4 * smaller(Vectors * kLanes, kWords));
      U32 words[Vectors];
      PLANCHA_UNROLL
      for (int v = 0; v < Vectors; ++v)
        words[v] = load<U32>(part + at + 4 * ((lane + v * kLanes) % kWords));
      PLANCHA_UNROLL
      for (int byte = 0; byte < 2; ++byte)
        add_pairs<Bits>(
            sums, words, [=](int v) { return 8 * byte + (lane + v * kLanes) / kWords * Bits; },
            factors, page * kPageTokens / 2 + row + byte * kRows);
    }
  }
};

}  // namespace plancha::PLANCHA_ISA
