#pragma once

#include <vector>

#include "runtime/batch.h"
#include "runtime/layer_cache.h"
#include "runtime/scratch.h"

namespace plancha {

// The rows of each of a step's sequences.
std::vector<Range> sequence_rows(const Batch& batch);

// One KV head's queries from some consecutive tokens, attending to one segment after another.
// It serves policies under which each head has keys of its own.
class Sweep {
 public:
  explicit Sweep(const Kernels& kernels) : kernels_(&kernels) {}

  void reserve(const AttentionLayer& layer, int tokens);
  // The first token sees `keys` keys, and each further token one more.
  void begin(const AttentionLayer& layer, int head, Range rows, int keys);
  // If there are `weights`, each query's go there, `stride` apart.
  void attend(const Segment& segment, int index, float* weights = nullptr, size_t stride = 0);
  // Counts further keys, of which a query has only a summary.
  void include(int query, const float* summary);
  void write() const;

  int queries() const { return (rows_.end - rows_.begin) * group_; }
  int keys_of(int query) const { return keys_ + query / group_; }
  // The top score and the total of the weights: so far, or in the last segment.
  const float* totals(int query) const { return summary(merged_, query) + padded(dims_); }
  const float* last_totals(int query) const { return summary(last_, query) + padded(dims_); }

 private:
  float* summary(const Scratch<float>& all, int query) const {
    return all.data() + size_t(query) * summary_size(dims_);
  }
  int row_of(int query) const { return rows_.begin + query / group_; }
  int head_of(int query) const { return head_ * group_ + query % group_; }

  const Kernels* kernels_;
  const AttentionLayer* layer_ = nullptr;
  int head_ = 0, keys_ = 0, group_ = 1, dims_ = 0;
  Range rows_ = {};
  std::vector<Query> queries_;
  Scratch<float> merged_, last_;
};

}  // namespace plancha
