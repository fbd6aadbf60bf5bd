#pragma once

#include <atomic>
#include <vector>

#include "runtime/profile.h"
#include "runtime/sweep.h"
#include "runtime/thread_pool.h"

namespace plancha {

// Each key in 4 bits: less its mean, in a basis that spreads its few large dimensions.
struct Sketch {
  LayerCache cache;
  const float* basis;        // [head][dim][dim]
  const float* mean_values;  // [head][dim]
};

// InfiniGen: whole keys and values lie in a slow tier, and a token past the prompt fetches only
// those that their sketches say will matter. A slab there has each token's bytes together.
//
// The others keep the weight that their sketches give them, with the mean value. Were it shared out
// among the chosen, every head's result would grow, which does more harm than what is left out.
class Fetcher {
 public:
  Fetcher(const Kernels& kernels, ThreadPool& pool);

  void store(const LayerCache& cache, const Sketch& sketch, const float* keys, const float* values,
             int page, int slot) const;
  void run(const Batch& batch, const AttentionLayer& layer, const Sketch& sketch);
  // Of the last run.
  Work work() const { return {double(bytes_), double(products_)}; }

 private:
  struct Workspace {
    Sweep sweep;
    Scratch<std::byte> slabs = {};
    Scratch<float> vectors = {}, summaries = {}, weights = {}, tops = {}, promise = {};
    std::vector<Query> queries = {};
    std::vector<uint64_t> ranks = {};
    std::vector<int> chosen = {};
  };
  struct Task {
    const AttentionLayer& layer;
    const Sketch& sketch;
    const std::vector<int>& pages;
    int head;
    Workspace& work;
  };

  void reserve(const Batch& batch, const AttentionLayer& layer, const Sketch& sketch);
  void estimate(const Task& task, int row, int keys);
  static void choose(Workspace& work, const Retention& retention, int keys);
  void attend(const Task& task, Range rows);
  static void include_rest(const Task& task, int keys);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Workspace> workspaces_;
  std::atomic<int64_t> bytes_{0}, products_{0};
};

}  // namespace plancha
