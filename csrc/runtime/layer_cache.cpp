#include "runtime/layer_cache.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace plancha {
namespace {

const float* centroid(const LayerCache& cache, int head, bool is_value, int index) {
  return cache.centroids + ((2 * head + is_value) * kCentroids + index) * cache.head_dim;
}

// A token's heads choose together.
int nearest_centroid(const Kernels& kernels, const LayerCache& cache, const float* x,
                     bool is_value) {
  float distances[kCentroids] = {};
  for (int head = 0; head < cache.heads; ++head)
    for (int c = 0; c < kCentroids; ++c)
      distances[c] += kernels.squared_distance(x + head * cache.head_dim,
                                               centroid(cache, head, is_value, c), cache.head_dim);
  return int(std::ranges::min_element(distances) - distances);
}

}  // namespace

Segment LayerCache::segment(int head, float scale) const {
  return {{}, {}, head_dim, scale, centroids ? centroid(*this, head, false, 0) : nullptr};
}

void LayerCache::encode(const Kernels& kernels, const float* keys, const float* values, Range own,
                        std::byte* out, size_t stride) const {
  const int key_index = centroids ? nearest_centroid(kernels, *this, keys, false) : 0;
  const int value_index = centroids ? nearest_centroid(kernels, *this, values, true) : 0;
  out += own.begin * stride;
  for (int head = own.begin; head < own.end; ++head, out += stride) {
    const float *key = keys + head * head_dim, *value = values + head * head_dim;
    float key_rest[kMaxHeadDim], value_rest[kMaxHeadDim];
    const auto subtract = [&](const float*& x, const float* y, float* rest) {
      std::transform(x, x + head_dim, y, rest, std::minus());
      x = rest;
    };
    if (mean_keys) subtract(key, mean_keys + head * head_dim, key_rest);
    if (centroids) {
      subtract(key, centroid(*this, head, false, key_index), key_rest);
      subtract(value, centroid(*this, head, true, value_index), value_rest);
      out[token_bytes() - 2] = std::byte(key_index);
      out[token_bytes() - 1] = std::byte(value_index);
    }
    format->encode(key, value, head_dim, out);
  }
}

void AttentionLayer::begin(int row, int query_head, float* summary) const {
  const int dims = cache.head_dim;
  float top = rule.sinks ? rule.sinks[query_head] : -HUGE_VALF;
  // Taking the mean from the keys lowers all their scores alike, so a sink must follow.
  if (rule.sinks && cache.mean_keys) {
    const float* mean = cache.mean_keys + query_head / group() * dims;
    top -= rule.scale * std::inner_product(mean, mean + dims, query(row, query_head), 0.f);
  }
  std::fill_n(summary, padded(dims), 0.f);
  summary[padded(dims)] = top;
  summary[padded(dims) + 1] = rule.sinks ? 1 : 0;
}

}  // namespace plancha
