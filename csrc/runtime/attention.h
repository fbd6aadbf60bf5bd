#pragma once

#include <vector>

#include "kernels/api.h"
#include "runtime/batch.h"
#include "runtime/layer_cache.h"
#include "runtime/profile.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace plancha {

// Cuts a step's attention into tasks. Every query's segments are summarised one by one and
// merged from left to right, so how they are shared out changes no bit.
class Attention {
 public:
  Attention(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), workspaces_(pool.size()) {}

  // Called once a step. The batch must outlive the calls to run.
  void plan(const Batch& batch);
  void run(const AttentionLayer& layer);
  Work work(const AttentionLayer& layer) const;

 private:
  // Tokens that read the same first page, and so probably many: they attend together.
  struct QueryTile {
    Range members;      // of order_
    int segments;       // that its furthest token reaches
    int first_segment;  // counting those of the tiles before it
    size_t first_slot;  // likewise, counting each segment once a member
  };
  // When threads outnumber the tasks, a KV head's queries are split into several groups. Here,
  // each of those counts as a head.
  struct Layer : AttentionLayer {
    int splits;
    int heads, group;
    size_t token_floats;  // in the summaries of one token's group
  };
  // The keys of one head that one of a step's tokens has in one segment.
  struct Cursor {
    int member, head, segment;
  };
  struct Workspace {
    std::vector<Query> queries;
    Scratch<float> summaries;
  };

  // Into how many runs to cut a head's values, so that this many tasks become one for each thread.
  int runs_of_values(const Layer& layer, int tasks) const;
  void run_by_tile(const Layer& layer);
  void run_by_segment(const Layer& layer);
  void begin(const Layer& layer, const QueryTile& tile, int head, float* summaries);
  void summarise(const Layer& layer, const QueryTile& tile, int head, int segment, Range dims,
                 float* summaries, int thread);
  void merge(const Layer& layer, const QueryTile& tile, int segment, Range dims, float* into,
             const float* next);
  void write(const Layer& layer, const QueryTile& tile, int head, Range dims,
             const float* summaries);
  Cursor cursor_after(const Layer& layer, const QueryTile& tile, Cursor last) const;
  void find_slabs(const Layer& layer, Cursor cursor,
                  const std::byte* (&slabs)[kSegmentPages]) const;
  Query sight(const AttentionLayer& layer, int index, int segment) const;
  bool share_pages(const Layer& layer, const Token& a, const Token& b, int segment) const;
  const std::vector<int>& pages_of(const AttentionLayer& layer, const Token& token) const {
    return batch_->page_table(token.sequence, layer.cache.layer_group);
  }
  const Token& member(int index) const { return batch_->tokens[order_[index]]; }

  const Kernels& kernels_;
  ThreadPool& pool_;
  const Batch* batch_ = nullptr;
  std::vector<int> first_pages_;  // each sequence's first that is not freed
  std::vector<int> order_;
  std::vector<QueryTile> tiles_;
  std::vector<int> segment_tiles_;  // the tile of each segment, all tiles in a row
  size_t slots_ = 0;
  std::vector<Workspace> workspaces_;
  Scratch<float> segment_summaries_;
  // Zeros, read in place of a freed page. Its keys weigh nothing, but 0 * NaN would not be 0.
  std::vector<std::byte> blank_slab_;
};

}  // namespace plancha
