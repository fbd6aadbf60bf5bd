// Attention over one segment of pages. Its rows are queries from any tokens and any heads of a
// group, so prefill, decoding and requests that share a prefix are all the same case.
//
// Layout: a segment is kSegmentPages slabs, and a slab is one KV head's share of a page:
// [keys][values][centroid indices, if any]. Each query's result is a summary:
// [padded(head_dim) weighted values][top score][total of the weights].
#pragma once

#include "kernels/kv_parts.h"

namespace plancha::PLANCHA_ISA {

// exp(x) for x up to 0, to a few parts in a million, which is far finer than any cache. Exactly 1
// at 0, and 0 below -87. The polynomial is a minimax fit to a power of two.
PLANCHA_INLINE F32 weight_of(F32 x) {
  constexpr float kTerms[] = {0.0559064276f, 0.240240991f, 0.693124175f, 1.f};
  const F32 twos = x * 1.44269504f, rounded = twos + kRounder, rest = twos - (rounded - kRounder);
  F32 series = splat(9.58285294e-3f);
  PLANCHA_UNROLL
  for (float term : kTerms) series = fma(series, rest, splat(term));
  return x < -87.f ? F32{} : F32(U32(series) + (U32(rounded) << 23));
}

// Slots that a query may not see are overwritten, never multiplied: they can hold stale NaNs.
// Returns the top score of the rest.
PLANCHA_INLINE float hide_unseen(float* scores, const Query& query, int first, int last) {
  for (int key = first; key < query.keys.begin; ++key) scores[key] = -kInfinity;
  for (int key = query.gap.begin; key < query.gap.end; ++key) scores[key] = -kInfinity;
  for (int key = first; query.unchosen && key < query.keys.end; ++key)
    scores[key] = query.unchosen[key / 32] >> key % 32 & 1 ? -kInfinity : scores[key];
  for (int key = query.keys.end / kLanes * kLanes; key < last; key += kLanes)
    store(scores + key, keep_first(load<F32>(scores + key), query.keys.end - key, -kInfinity));
  F32 tops = splat(-kInfinity);
  for (int key = first; key < query.keys.end; key += kPageTokens) {
    F32 own = load<F32>(scores + key);
    PLANCHA_UNROLL
    for (int i = kLanes; i < kPageTokens; i += kLanes) own = max(own, load<F32>(scores + key + i));
    tops = max(tops, own);
  }
  return largest_lane(tops);
}

// Turns each query's scores into weights, zero for the rest of the pages that the tile has scored.
// All the tops are found first, so that no row waits for its own.
[[gnu::noinline]] inline void soften(const Tile& tile, int rows) {
  const int first = tile.pages.begin * kPageTokens, last = tile.pages.end * kPageTokens;
  const int top_at = padded(tile.segment.head_dim);
  for (int row = 0; row < rows; ++row)
    tile.queries[row].summary[top_at] =
        hide_unseen(tile.scores[row], tile.queries[row], first, last);
  for (int row = 0; row < rows; ++row) {
    const Query& query = tile.queries[row];
    float* scores = tile.scores[row];
    const float top = query.summary[top_at];
    query.summary[top_at + 1] = sum_of(last - first, [&](int key) {
      const F32 weights = weight_of(load<F32>(scores + first + key) - top);
      store(scores + first + key, weights);
      return weights;
    });
    for (int key = first; query.weights && key < padded(query.keys.end); key += kLanes)
      store(query.weights + key, load<F32>(scores + key));
  }
}

// A slab ends with the index of each key's centroid, and then of each value's.
PLANCHA_INLINE int centroid_of(const Segment& segment, int indices_at, int key) {
  return int(segment.slabs[key / kPageTokens][indices_at + key % kPageTokens]) % kCentroids;
}

inline void score_centroids(const Segment& segment, int indices_at, const Query& query,
                            float* scores) {
  const int dims = segment.head_dim;
  float products[kCentroids];
  for (int c = 0; c < kCentroids; ++c)
    products[c] = segment.scale * sum_of(dims, [&](int i) {
                    return load_first(query.vector + i, dims - i) *
                           load_first(segment.centroids + c * dims + i, dims - i);
                  });
  for (int key = query.keys.begin; key < query.keys.end; ++key)
    scores[key] += products[centroid_of(segment, indices_at, key)];
}

inline void weigh_centroids(const Segment& segment, int indices_at, const Query& query,
                            const float* weights) {
  const int dims = segment.head_dim;
  float shares[kCentroids] = {};
  for (int key = query.keys.begin; key < query.keys.end; ++key)
    shares[centroid_of(segment, indices_at + kPageTokens, key)] += weights[key];
  for (int c = 0; c < kCentroids; ++c)
    for (int dim = segment.dims.begin; dim < smaller(segment.dims.end, dims); ++dim)
      query.summary[dim] += shares[c] * segment.centroids[(kCentroids + c) * dims + dim];
}

template <class Keys, class Values>
void attend(const Segment& segment, const Query* queries, int count) {
  const int dims = segment.head_dim, values_at = Keys::token_bytes(dims) * kPageTokens;
  const int indices_at = values_at + Values::token_bytes(dims) * kPageTokens;
  const int most = ceil_div(count, ceil_div(count, Keys::kTileRows));
  alignas(64) ScratchRow scores[Keys::kTileRows];
  for (; count > 0; queries += most, count -= most) {
    const int rows = smaller(most, count);
    Range keys = queries[0].keys;
    for (int row = 1; row < rows; ++row)
      keys = {smaller(keys.begin, queries[row].keys.begin),
              larger(keys.end, queries[row].keys.end)};
    const Range pages = {keys.begin / kPageTokens, ceil_div(keys.end, kPageTokens)};
    const Tile tile = {segment, queries, scores, pages, keys.end, values_at};

    with_constant<Keys::kTileRows>(rows, [&]<int Count>() { Keys::template score<Count>(tile); });
    for (int row = 0; segment.centroids && row < rows; ++row)
      score_centroids(segment, indices_at, queries[row], scores[row]);
    soften(tile, rows);
    with_constant<Keys::kTileRows>(rows, [&]<int Count>() { Values::template weigh<Count>(tile); });
    for (int row = 0; segment.centroids && row < rows; ++row)
      weigh_centroids(segment, indices_at, queries[row], scores[row]);
  }
}

template <class Keys, class Values, bool HasCentroids = false>
constexpr KvFormat describe_kv(const char* name) {
  struct Layout {
    static int token_bytes(int dims) {
      return Keys::token_bytes(dims) + Values::token_bytes(dims) + 2 * HasCentroids;
    }
    static void encode(const float* key, const float* value, int dims, std::byte* token) {
      Keys::encode(Head(key, dims), token);
      Values::encode(Head(value, dims), token + Keys::token_bytes(dims));
    }
    static void put(const std::byte* token, int dims, int slot, Range bytes, std::byte* slab) {
      const auto put_those = [&](auto is_wanted) {
        int from = 0;
        for_each_piece<Keys, Values, HasCentroids>(dims, slot, [&](int at, int size) {
          if (is_wanted(from)) std::memcpy(slab + at, token + from, size);
          from += size;
        });
      };
      // Most pieces are a byte or two, so the usual case is spared a test for each.
      if (bytes.begin == 0 && bytes.end >= token_bytes(dims))
        put_those([](int) { return true; });
      else
        put_those([=](int from) { return from >= bytes.begin && from < bytes.end; });
    }
    static void take(const std::byte* slab, int dims, int slot, std::byte* token) {
      for_each_piece<Keys, Values, HasCentroids>(dims, slot, [&](int at, int size) {
        std::memcpy(token, slab + at, size);
        token += size;
      });
    }
  };
  return {name,        HasCentroids, Layout::token_bytes, Layout::encode,
          Layout::put, Layout::take, attend<Keys, Values>};
}

inline float index_score(const float* queries, int heads, const float* key, int dims) {
  float total = 0;
  for (const float* query = queries; query < queries + heads * dims; query += dims) {
    const float product = sum_of(dims, [&](int i) {
      return load_first(query + i, dims - i) * load_first(key + i, dims - i);
    });
    total += product > 0 ? product : 0;
  }
  return total;
}

inline void merge(float* summary, const float* next, int head_dim, Range dims) {
  const int top_at = padded(head_dim), total_at = top_at + 1;
  const F32 old_top = splat(summary[top_at]), new_top = splat(next[top_at]);
  const F32 top = max(old_top, new_top);
  const F32 old_share = exp(old_top - top), new_share = exp(new_top - top);
  const auto blend = [&](F32 old, F32 added) { return fma(old, old_share, added * new_share); };
  for (int dim = dims.begin; dim < dims.end; dim += kLanes)
    store(summary + dim, blend(load<F32>(summary + dim), load<F32>(next + dim)));
  summary[top_at] = top[0];
  summary[total_at] = blend(splat(summary[total_at]), splat(next[total_at]))[0];
}

inline void normalise(const float* summary, int head_dim, Range dims, float* out) {
  const float inverse = 1.f / summary[padded(head_dim) + 1];
  for (int dim = dims.begin; dim < smaller(dims.end, head_dim); ++dim)
    out[dim] = summary[dim] * inverse;
}

}  // namespace plancha::PLANCHA_ISA
