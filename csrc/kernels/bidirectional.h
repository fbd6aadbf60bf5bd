// An encoder's attention, in floats. The result depends on nothing but the input's own tokens.
//
// Layout: the scratch holds the keys as [panel of keys][dimension][key], the values as
// [panel of dimensions][key][dimension], and then a row of scores for each query of a tile.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

static_assert(kFloatTileTokens <= kMaxFloatTileTokens);

// out[token] = x[token] @ panel, which is [depth][kPanel].
template <int Tokens>
void multiply_panel(const float* x, size_t x_stride, const float* panel, int depth, float* out,
                    size_t out_stride) {
  constexpr int kVectors = tile_vectors(kFloatTileSums, Tokens);
  for (int first = 0; first < kPanel; first += kVectors * kLanes) {
    F32 sums[Tokens][kVectors] = {};
    PLANCHA_UNROLL_TWICE
    for (size_t i = 0; i < size_t(depth); ++i) {
      F32 weights[kVectors];
      PLANCHA_UNROLL
      for (int v = 0; v < kVectors; ++v)
        weights[v] = load<F32>(panel + i * kPanel + first + v * kLanes);
      PLANCHA_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const F32 input = splat(x[t * x_stride + i]);
        PLANCHA_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[t][v] = fma(weights[v], input, sums[t][v]);
      }
    }
    PLANCHA_UNROLL
    for (int i = 0; i < Tokens * kVectors; ++i)
      store(out + i / kVectors * out_stride + first + i % kVectors * kLanes,
            sums[i / kVectors][i % kVectors]);
  }
}

inline void pack_head(const BidirectionalHead& head, Range seen, float* keys, float* values) {
  const int count = seen.end - seen.begin, dims = head.head_dim;
  std::memset(keys + size_t(padded(count) - kPanel) * dims, 0, sizeof(float) * kPanel * dims);
  for (size_t at = 0; at < size_t(count); ++at) {
    const float* key = head.keys + (seen.begin + at) * head.kv_stride;
    const float* value = head.values + (seen.begin + at) * head.kv_stride;
    float* column = keys + at / kPanel * kPanel * dims + at % kPanel;
    for (int i = 0; i < dims; ++i) column[i * kPanel] = key[i] * head.scale;
    for (int i = 0; i < padded(dims); i += kLanes)
      store(values + (size_t(i / kPanel) * count + at) * kPanel + i % kPanel,
            load_first(value + i, dims - i));
  }
}

// Turns scores into weights that are zero outside `seen`, and returns their sum.
inline float soften(float* scores, int count, Range seen, const float* biases) {
  for (int i = 0; biases && i < count; i += kLanes)
    store(scores + i, load<F32>(scores + i) + load<F32>(biases + i));
  for (int i = 0; i < seen.begin; ++i) scores[i] = -kInfinity;
  for (int i = seen.end; i < count; ++i) scores[i] = -kInfinity;
  F32 tops = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) tops = max(tops, load<F32>(scores + i));
  const float top = largest_lane(tops);
  return sum_of(count, [=](int i) {
    const F32 weights = exp(load<F32>(scores + i) - top);
    store(scores + i, weights);
    return weights;
  });
}

inline void attend_bidirectionally(const BidirectionalHead& head, int tokens, Range queries,
                                   float* scratch) {
  const int dims = head.head_dim, reach = smaller(head.window, tokens) - 1;
  const auto seen_by = [&](int first, int end) {
    return Range{larger(0, first - reach), smaller(tokens, end + reach)};
  };
  const Range packed = seen_by(queries.begin, queries.end);
  const size_t count = packed.end - packed.begin, stride = padded(int(count)) + kLanes;
  float *keys = scratch, *values = keys + size_t(padded(int(count))) * padded(dims);
  float* scores = values + count * padded(dims);
  pack_head(head, packed, keys, values);

  for (int first = queries.begin; first < queries.end; first += kFloatTileTokens) {
    const int tile = smaller(kFloatTileTokens, queries.end - first);
    const auto multiply = [tile](auto... arguments) {
      with_constant<kFloatTileTokens>(tile,
                                      [&]<int Tokens>() { multiply_panel<Tokens>(arguments...); });
    };
    // The tile's scores start with a whole panel of keys.
    const Range seen = seen_by(first, first + tile);
    const int skipped = (seen.begin - packed.begin) / kPanel * kPanel;
    const int start = packed.begin + skipped, length = seen.end - start;
    for (int at = 0; at < length; at += kPanel)
      multiply(head.queries + first * head.query_stride, head.query_stride,
               keys + size_t(skipped + at) * dims, dims, scores + at, stride);

    float totals[kFloatTileTokens];
    for (int t = 0; t < tile; ++t) {
      const Range own = seen_by(first + t, first + t + 1);
      totals[t] = soften(scores + t * stride, padded(length), {own.begin - start, own.end - start},
                         head.biases ? head.biases + (start - first - t) : nullptr);
    }
    for (int dim = 0; dim < dims; dim += kPanel) {
      alignas(64) float mixed[kFloatTileTokens][kPanel];
      multiply(scores, stride, values + dim * count + size_t(skipped) * kPanel, length, *mixed,
               size_t(kPanel));
      for (int t = 0; t < tile; ++t)
        for (int i = 0; i < smaller(kPanel, dims - dim); i += kLanes)
          store_first(head.out + (first + t) * head.query_stride + dim + i,
                      load<F32>(mixed[t] + i) * (1 / totals[t]), dims - dim - i);
    }
  }
}

}  // namespace plancha::PLANCHA_ISA
