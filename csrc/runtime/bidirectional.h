#pragma once

#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/profile.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace plancha {

struct BidirectionalLayer {
  Rows queries, keys, values, out;
  int head_dim;
  float scale;
  int window;
  // If not empty: for each head, one for each offset from 1 - longest up, and then kPanel more.
  std::span<const float> biases = {};

  int heads() const { return queries.width / head_dim; }
  int longest_biased() const { return (int(biases.size() / heads()) - kPanel + 1) / 2; }
};

// An encoder's attention, over each of the whole inputs that a batch has end to end.
class BidirectionalAttention {
 public:
  BidirectionalAttention(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratches_(pool.size()) {}

  void admit(const BidirectionalLayer& layer, int max_tokens);
  void plan(const Batch& batch);
  void run(const BidirectionalLayer& layer, ThreadPool::Turn& turn);
  Work work(const BidirectionalLayer& layer) const;

 private:
  struct Block {
    int first_row, tokens;  // of its input
    Range queries;
  };

  static double products(const BidirectionalLayer& layer, const Block& block);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<Scratch<float>> scratches_;
  std::vector<Block> blocks_;
};

}  // namespace plancha
