#include "runtime/sweep.h"

#include <algorithm>

namespace plancha {

std::vector<Range> sequence_rows(const Batch& batch) {
  std::vector<Range> runs;
  for (int row = 0; row < int(batch.tokens.size()); ++row) {
    if (row == 0 || batch.tokens[row].sequence != batch.tokens[row - 1].sequence)
      runs.push_back({row, row});
    ++runs.back().end;
  }
  return runs;
}

void Sweep::reserve(const AttentionLayer& layer, int tokens) {
  const size_t count = size_t(tokens) * layer.group();
  queries_.reserve(count);
  merged_.reserve(count * summary_size(layer.cache.head_dim));
  last_.reserve(count * summary_size(layer.cache.head_dim));
}

void Sweep::begin(const AttentionLayer& layer, int head, Range rows, int keys) {
  layer_ = &layer, head_ = head, rows_ = rows, keys_ = keys;
  group_ = layer.group(), dims_ = layer.cache.head_dim;
  for (int i = 0; i < queries(); ++i) layer.begin(row_of(i), head_of(i), summary(merged_, i));
}

void Sweep::attend(const Segment& segment, int index, float* weights, size_t stride) {
  queries_.clear();
  for (int i = 0; i < queries(); ++i)
    if (const int end = std::min(keys_of(i) - index * kSegmentTokens, kSegmentTokens); end > 0)
      queries_.push_back({.vector = layer_->query(row_of(i), head_of(i)),
                          .keys = {0, end},
                          .summary = summary(last_, i),
                          .weights = weights ? weights + i * stride : nullptr});
  layer_->cache.format->attend(segment, queries_.data(), int(queries_.size()));
  for (int i = queries() - int(queries_.size()); i < queries(); ++i)
    kernels_->merge(summary(merged_, i), summary(last_, i), dims_, {0, padded(dims_)});
}

void Sweep::include(int query, const float* other) {
  kernels_->merge(summary(merged_, query), other, dims_, {0, padded(dims_)});
}

void Sweep::write() const {
  for (int i = 0; i < queries(); ++i)
    kernels_->normalise(summary(merged_, i), dims_, {0, padded(dims_)},
                        layer_->out[row_of(i)] + head_of(i) * dims_);
}

}  // namespace plancha
