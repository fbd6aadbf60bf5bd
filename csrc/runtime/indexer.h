// Sparse attention's choice of keys. Index, in graph/layers.py, defines it.
#pragma once

#include <utility>
#include <vector>

#include "kernels/api.h"
#include "runtime/batch.h"
#include "runtime/layer_cache.h"
#include "runtime/thread_pool.h"

namespace plancha {

struct IndexLayer {
  Rows queries, keys;
  int group_tokens, chosen_groups;
  int layer_group;
  size_t offset;  // within a page, of its groups' keys
};

class Indexer {
 public:
  Indexer(const Kernels& kernels, PagePool pages, ThreadPool& pool)
      : kernels_(kernels), pages_(pages), pool_(pool), rankings_(pool.size()) {}

  void admit(const IndexLayer& layer) const;
  void store(const IndexLayer& layer, const Batch& batch, int row) const;
  void choose(const IndexLayer& layer, const Batch& batch);
  // For each row of the last choice, a bit for each key that it left out, in whole segments.
  const KeyMasks& unchosen() const { return unchosen_; }

 private:
  float* key_of(const IndexLayer& layer, const std::vector<int>& pages, int group) const;

  const Kernels& kernels_;
  const PagePool pages_;
  ThreadPool& pool_;
  std::vector<std::vector<std::pair<float, int>>> rankings_;  // each thread's
  KeyMasks unchosen_;
};

}  // namespace plancha
