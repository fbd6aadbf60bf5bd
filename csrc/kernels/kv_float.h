// Keys and values of 16 or 8 bits that are widened to floats as they are read.
//
// Layout of a slab:
//   keys    [token] scales, then int16s as [dim / 2][token][dim % 2] or E4M3 as [dim][token]
//   values  for E4M3, [token] scales; then halves or E4M3 as [dim / 32][token][dim % 32]
#pragma once

#include "kernels/kv_parts.h"

namespace plancha::PLANCHA_ISA {

// A float scale, and then E4M3 floats whose largest is 448.
inline void encode_e4m3(const Head& head, std::byte* token) {
  const float unit = head.peak() / 448;
  store(token, unit * 256);  // as load_e4m3 divides by that
  for (int dim = 0; dim < padded(head.dims); dim += kLanes) {
    const F32 size = min(abs(head.at(dim) / unit), splat(448));
    const I32 bits = I32(size);
    const I32 normal = (bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    // Floats near 2^14 are 2^-9 apart, as the subnormal codes are.
    const I32 subnormal = I32(U32(size + 0x1p14f) - U32(splat(0x1p14f)));
    const I32 code = (size < 0x1p-6f ? subnormal : normal) & 127;
    store_i8(token + 4 + dim, code | (I32(head.at(dim)) >> 31 & -128));
  }
}

// sums[row][v] += in[row][at] * entries[v]
template <int Count, int Vectors>
PLANCHA_INLINE void add_products(F32 (&sums)[Count][Vectors], const F32 (&entries)[Vectors],
                                 const ScratchRow* in, int at) {
  PLANCHA_UNROLL
  for (int row = 0; row < Count; ++row) {
    const F32 factor = splat(in[row][at]);
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(entries[v], factor, sums[row][v]);
  }
}

// Keys have a few large dimensions, and rounding those to f16 would move logprobs several times as
// much as all other rounding does. So they are scaled int16s.
template <int Bits>
struct FloatKeys {
  static constexpr int kTileRows = kFloatTileTokens;
  static constexpr int kDimBytes = Bits / 8 * kPageTokens;

  static int token_bytes(int dims) { return 4 + padded(dims) * Bits / 8; }

  static void encode(const Head& key, std::byte* token) {
    if constexpr (Bits == 8) return encode_e4m3(key, token);
    const float unit = key.peak() / 32766;
    store(token, unit * 0x1p-16f);
    alignas(64) uint32_t codes[kMaxHeadDim];
    for (int dim = 0; dim < padded(key.dims); dim += kLanes)
      store(codes + dim, low_halves(key.at(dim), 1 / unit));
    // The odd dimension is read as the whole word, with the even one as its fraction. That is
    // signed, so it moves the odd one by at most half a unit either way.
    for (int dim = 0; dim < padded(key.dims); dim += 2)
      store(token + 4 + 2 * dim, (codes[dim + 1] << 16) + uint32_t(int16_t(codes[dim])));
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    constexpr int kSize = Bits == 8 ? 1 : 4;
    visit(4 * slot, 4);
    for (int at = 0; at < padded(dims) * kDimBytes; at += kSize * kPageTokens)
      visit(kHeaderBytes + at + kSize * slot, kSize);
  }

  template <int Count>
  [[gnu::noinline]] static void score(const Tile& tile) {
    const int dims = tile.segment.head_dim;
    alignas(64) ScratchRow queries[Count];
    for (int row = 0; row < Count; ++row)
      for (int dim = 0; dim < dims; ++dim)
        queries[row][dim] = tile.queries[row].vector[dim] * tile.segment.scale;
    for (int page = tile.pages.begin; page < tile.pages.end; ++page)
      score_page<Count>(tile.keys(page), tile.after_keys(page), dims, queries, tile.scores,
                        page * kPageTokens);
  }

 private:
  PLANCHA_INLINE static F32 read(const std::byte* pair, int odd, int key) {
    if constexpr (Bits == 8) return load_e4m3(pair + odd * kDimBytes + key);
    return to_float(I32(load<U32>(pair + 4 * key) << (odd ? 0 : 16)));
  }

  template <int Count>
  PLANCHA_INLINE static void score_page(const std::byte* part, const std::byte* upcoming, int dims,
                                        const ScratchRow* queries, ScratchRow* scores, int to) {
    constexpr int kVectors = tile_vectors(kFloatTileSums, Count);
    prefetch_lines(upcoming, kHeaderBytes);
    for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
      F32 sums[Count][kVectors] = {};
      for (int dim = 0; dim < dims; dim += 2) {
        const size_t at = kHeaderBytes + dim * kDimBytes;
        prefetch_lines(upcoming + at, 2 * kDimBytes);
        PLANCHA_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          F32 entries[kVectors];
          PLANCHA_UNROLL
          for (int v = 0; v < kVectors; ++v) entries[v] = read(part + at, odd, lane + v * kLanes);
          add_products(sums, entries, queries, dim + odd);
        }
      }
      PLANCHA_UNROLL
      for (int i = 0; i < Count * kVectors; ++i) {
        const int row = i / kVectors, key = lane + i % kVectors * kLanes;
        store(&scores[row][to + key], sums[row][i % kVectors] * load<F32>(part + 4 * key));
      }
    }
  }
};

template <int Bits>
struct FloatValues {
  static constexpr int kScaleBytes = Bits == 8 ? 4 : 0, kRunBytes = kPanel * Bits / 8;

  static int token_bytes(int dims) { return kScaleBytes + padded(dims) * Bits / 8; }

  static void encode(const Head& value, std::byte* token) {
    if constexpr (Bits == 8) return encode_e4m3(value, token);
    // Saturates, since an infinity would not vanish under the zero weight of a masked key.
    for (int dim = 0; dim < padded(value.dims); dim += kLanes)
      store_f16(token + 2 * dim, min(splat(65504.f), max(splat(-65504.f), value.at(dim))));
  }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    if constexpr (Bits == 8) visit(4 * slot, 4);
    for (int dim = 0; dim < dims; dim += kPanel) visit(runs_at(dim) + slot * kRunBytes, kRunBytes);
  }

  template <int Count>
  [[gnu::noinline]] static void weigh(const Tile& tile) {
    if constexpr (Bits == 8) apply_scales(tile, Count);
    for (int dim = 0; dim < tile.segment.head_dim; dim += kPanel) weigh_run<Count>(tile, dim);
  }

 private:
  static int runs_at(int dim) { return (kScaleBytes + dim * Bits / 8) * kPageTokens; }

  static void apply_scales(const Tile& tile, int rows) {
    for (int page = tile.pages.begin; page < tile.pages.end; ++page) {
      prefetch_lines(tile.after_values(page), kHeaderBytes);
      for (int row = 0; row < rows; ++row)
        for (int slot = 0; slot < kPageTokens; slot += kLanes) {
          float* weights = &tile.scores[row][page * kPageTokens + slot];
          store(weights, weighted(load<F32>(weights), load<F32>(tile.values(page) + 4 * slot)));
        }
    }
  }

  template <int Count>
  PLANCHA_INLINE static void weigh_run(const Tile& tile, int dim) {
    constexpr int kVectors = tile_vectors(kFloatTileSums, Count);
    const ScratchRow* weights = tile.scores;
    for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
      F32 sums[Count][kVectors] = {};
      for (int page = tile.pages.begin; page < tile.pages.end; ++page) {
        const std::byte* runs = tile.values(page) + runs_at(dim) + lane * Bits / 8;
        const std::byte* upcoming = tile.after_values(page) + runs_at(dim);
        const int first = page * kPageTokens, count = smaller(kPageTokens, tile.end_key - first);
        for (int slot = 0; slot < count; ++slot) {
          prefetch(upcoming + slot * kRunBytes);
          F32 entries[kVectors];
          PLANCHA_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const std::byte* from = runs + slot * kRunBytes + v * kLanes * Bits / 8;
            entries[v] = Bits == 8 ? load_e4m3(from) : load_f16(from);
          }
          add_products(sums, entries, weights, first + slot);
        }
      }
      PLANCHA_UNROLL
      for (int i = 0; i < Count * kVectors; ++i)
        store(tile.queries[i / kVectors].summary + dim + lane + i % kVectors * kLanes,
              sums[i / kVectors][i % kVectors]);
    }
  }
};

}  // namespace plancha::PLANCHA_ISA
