// Keys and values as 8-bit floats (E4M3), which are widened as they are read.
//
// Layout of a slab:
//   keys    [token] scales, then [dim][token]
//   values  [token] scales, then [dim / 32][token][dim % 32]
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
                                 const auto* in, int at) {
  PLANCHA_UNROLL
  for (int row = 0; row < Count; ++row) {
    const F32 factor = splat(in[row][at]);
    PLANCHA_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(entries[v], factor, sums[row][v]);
  }
}

struct Fp8Keys {
  using QueryRow = float[kMaxHeadDim + 16];
  static constexpr int kTileRows = kFloatTileTokens;

  static int token_bytes(int dims) { return 4 + padded(dims); }
  static void encode(const Head& key, std::byte* token) { encode_e4m3(key, token); }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    visit(4 * slot, 4);
    for (int dim = 0; dim < padded(dims); ++dim) visit(kHeaderBytes + dim * kPageTokens + slot, 1);
  }

  template <int Count>
  [[gnu::noinline]] static void score(const Tile& tile) {
    const int dims = tile.segment.head_dim;
    alignas(64) QueryRow queries[Count];
    for (int row = 0; row < Count; ++row)
      for (int dim = 0; dim < dims; ++dim)
        queries[row][dim] = tile.queries[row].vector[dim] * tile.segment.scale;
    for (int page = tile.pages.begin; page < tile.pages.end; ++page)
      score_page<Count>(tile.keys(page), tile.after_keys(page), dims, queries, tile.scores,
                        page * kPageTokens);
  }

 private:
  template <int Count>
  PLANCHA_INLINE static void score_page(const std::byte* part, const std::byte* upcoming, int dims,
                                        const QueryRow* queries, ScratchRow* scores, int to) {
    constexpr int kVectors = tile_vectors(kFloatTileSums, Count);
    prefetch_lines(upcoming, kHeaderBytes);
    for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
      F32 sums[Count][kVectors] = {};
      for (int dim = 0; dim < dims; dim += 2) {
        const size_t at = kHeaderBytes + dim * kPageTokens;
        prefetch_lines(upcoming + at, 2 * kPageTokens);
        PLANCHA_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          F32 entries[kVectors];
          PLANCHA_UNROLL
          for (int v = 0; v < kVectors; ++v)
            entries[v] = load_e4m3(part + at + odd * kPageTokens + lane + v * kLanes);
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

struct Fp8Values {
  static int token_bytes(int dims) { return 4 + padded(dims); }
  static void encode(const Head& value, std::byte* token) { encode_e4m3(value, token); }

  PLANCHA_INLINE static void pieces(int dims, int slot, auto visit) {
    visit(4 * slot, 4);
    for (int dim = 0; dim < dims; dim += kPanel) visit(runs_at(dim) + slot * kPanel, kPanel);
  }

  template <int Count>
  [[gnu::noinline]] static void weigh(const Tile& tile) {
    apply_scales(tile, Count);
    for (int dim = tile.segment.dims.begin; dim < tile.segment.dims.end; dim += kPanel)
      weigh_run<Count>(tile, dim);
  }

 private:
  static int runs_at(int dim) { return (4 + dim) * kPageTokens; }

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
        const std::byte* runs = tile.values(page) + runs_at(dim) + lane;
        const std::byte* upcoming = tile.after_values(page) + runs_at(dim);
        const int first = page * kPageTokens, count = smaller(kPageTokens, tile.end_key - first);
        for (int slot = 0; slot < count; ++slot) {
          prefetch(upcoming + slot * kPanel);
          F32 entries[kVectors];
          PLANCHA_UNROLL
          for (int v = 0; v < kVectors; ++v)
            entries[v] = load_e4m3(runs + slot * kPanel + v * kLanes);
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
