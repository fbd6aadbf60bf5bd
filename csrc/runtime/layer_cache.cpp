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

// Encodes the heads of one token.
class Encoder {
 public:
  Encoder(const Kernels& kernels, const LayerCache& cache, const float* keys, const float* values)
      : cache_(cache),
        keys_(keys),
        values_(values),
        key_index_(cache.centroids ? nearest_centroid(kernels, cache, keys, false) : 0),
        value_index_(cache.centroids ? nearest_centroid(kernels, cache, values, true) : 0) {}

  void encode(int head, std::byte* out) const {
    const int dims = cache_.head_dim;
    const float *key = keys_ + head * dims, *value = values_ + head * dims;
    float key_rest[kMaxHeadDim], value_rest[kMaxHeadDim];
    const auto subtract = [&](const float*& x, const float* y, float* rest) {
      std::transform(x, x + dims, y, rest, std::minus());
      x = rest;
    };
    if (cache_.mean_keys) subtract(key, cache_.mean_keys + head * dims, key_rest);
    if (cache_.centroids) {
      subtract(key, centroid(cache_, head, false, key_index_), key_rest);
      subtract(value, centroid(cache_, head, true, value_index_), value_rest);
      out[cache_.token_bytes() - 2] = std::byte(key_index_);
      out[cache_.token_bytes() - 1] = std::byte(value_index_);
    }
    cache_.format->encode(key, value, dims, out);
  }

 private:
  const LayerCache& cache_;
  const float *keys_, *values_;
  int key_index_, value_index_;
};

}  // namespace

Segment LayerCache::segment(int head, float scale) const {
  return {{}, {}, head_dim, scale, centroids ? centroid(*this, head, false, 0) : nullptr};
}

void LayerCache::encode(const Kernels& kernels, const float* keys, const float* values,
                        std::byte* out, size_t stride) const {
  const Encoder encoder(kernels, *this, keys, values);
  for (int head = 0; head < heads; ++head) encoder.encode(head, out + head * stride);
}

void LayerCache::store(const Kernels& kernels, const float* keys, const float* values,
                       Range columns, int page, int slot) const {
  const Encoder encoder(kernels, *this, keys, values);
  const int size = token_bytes();
  alignas(64) std::byte token[kMaxTokenBytes];
  for (int head = columns.begin / head_dim; head * head_dim < columns.end; ++head) {
    encoder.encode(head, token);
    const auto byte_at = [&](int column) {
      return std::clamp(column - head * head_dim, 0, head_dim) * size / head_dim;
    };
    format->put(token, head_dim, slot, {byte_at(columns.begin), byte_at(columns.end)},
                slab(page, head));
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
