// Layers whose state has a fixed size. They go token by token, for a prompt too: a form that took
// many tokens at once would group its sums differently from decoding.
//
// Layout: a convolution's tile is [earlier input, the oldest first][kTileChannels], and a
// recurrence's is [key dimension][kPanel value columns]. Lanes are channels or columns.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

inline void convolve(const Convolution& layer, int tile, const Scan& scan) {
  const int width = padded(scan.x.width), first = tile * kTileChannels, kept = layer.taps - 1;
  const int channels = smaller(kTileChannels, width - first);
  const auto input = [&](int token) {
    return token < 0 ? scan.from + (kept + token) * kTileChannels : scan.x[token] + first;
  };
  for (int token = 0; scan.out.data && token < scan.tokens; ++token) {
    const float* window[kMaxTaps];
    for (int tap = 0; tap < layer.taps; ++tap) window[tap] = input(token - kept + tap);
    for (int at = 0; at < channels; at += kPanel) {
      const float* weights = layer.weights + first + at;
      F32 sums[kPanelVectors];
      PLANCHA_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        sums[v] = load<F32>(weights + layer.taps * width + v * kLanes);
      for (int tap = 0; tap < layer.taps; ++tap) {
        PLANCHA_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[v] = fma(load<F32>(weights + tap * width + v * kLanes),
                        load<F32>(window[tap] + at + v * kLanes), sums[v]);
      }
      PLANCHA_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        store(scan.out[token] + first + at + v * kLanes,
              layer.has_silu ? sums[v] * sigmoid(sums[v]) : sums[v]);
    }
  }
  for (int row = 0; row < kept; ++row)
    std::memmove(scan.to + row * kTileChannels, input(scan.tokens - kept + row),
                 channels * sizeof(float));
}

using Columns = F32[kPanelVectors];

// What a state holds for a key.
PLANCHA_INLINE void recall(const float* state, const float* key, int dims, Columns& held) {
  for (int dim = 0; dim < dims; ++dim) {
    PLANCHA_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      held[v] = fma(load<F32>(state + dim * kPanel + v * kLanes), splat(key[dim]), held[v]);
  }
}

// One token. While the new state is in registers, it is also asked for the next token's key, with
// the same arithmetic as `recall`'s.
template <bool Recalls, bool Fetches>
PLANCHA_INLINE void update(const RecurrenceTile& tile, const float* from, const Scan& scan,
                           int token, Columns& held) {
  const float *row = scan.x[token], *query = row + tile.query, *key = row + tile.key;
  const float* next_key = Recalls ? scan.x[token + 1] + tile.key : nullptr;
  const F32 decay = splat(row[tile.gates]), strength = splat(row[tile.gates + 1]);
  Columns change, out;
  PLANCHA_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const F32 value = load_first(row + tile.value + v * kLanes, tile.columns - v * kLanes);
    change[v] = strength * fma(held[v], -decay, value);
    out[v] = value * tile.skip;
    held[v] = F32{};
  }
  float* to = scan.to;
  const float* upcoming = scan.upcoming;
  for (int dim = 0, dims = tile.key_dim; dim < dims; ++dim) {
    if constexpr (Fetches)
      prefetch(upcoming + dim * kPanel), prefetch(upcoming + dim * kPanel + 16);
    const F32 own_key = splat(key[dim]), own_query = splat(query[dim]);
    const F32 later_key = splat(Recalls ? next_key[dim] : 0);
    PLANCHA_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const int at = dim * kPanel + v * kLanes;
      const F32 state = fma(own_key, change[v], load<F32>(from + at) * decay);
      store(to + at, state);
      out[v] = fma(state, own_query, out[v]);
      if constexpr (Recalls) held[v] = fma(state, later_key, held[v]);
    }
  }
  if (!scan.out.data) return;
  PLANCHA_UNROLL
  for (int v = 0; v < kPanelVectors; ++v)
    store_first(scan.out[token] + tile.out + v * kLanes, out[v], tile.columns - v * kLanes);
}

inline void recur(const RecurrenceTile& tile, const Scan& scan) {
  Columns held = {};
  if (tile.corrects) recall(scan.from, scan.x[0] + tile.key, tile.key_dim, held);
  const float* from = scan.from;
  for (int token = 0; token + 1 < scan.tokens; ++token, from = scan.to) {
    // Rows are too far apart for the hardware to see the next coming.
    const float* later = scan.x[smaller(token + 2, scan.tokens - 1)];
    for (int dim = 0; dim < tile.key_dim; dim += 16)
      prefetch(later + tile.query + dim), prefetch(later + tile.key + dim);
    prefetch(later + tile.value), prefetch(later + tile.value + tile.columns - 1);
    prefetch(later + tile.gates);
    if (tile.corrects)
      update<true, false>(tile, from, scan, token, held);
    else
      update<false, false>(tile, from, scan, token, held);
  }
  update<false, true>(tile, from, scan, scan.tokens - 1, held);
}

}  // namespace plancha::PLANCHA_ISA
