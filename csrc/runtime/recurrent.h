#pragma once

#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/layer_cache.h"
#include "runtime/profile.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace plancha {

// Where a tile of state lies among a sequence's pages.
struct TilePlace {
  int32_t page, offset;
};

struct RecurrentLayer {
  Rows x, out;
  std::span<const TilePlace> tiles;
  int tile_floats;
  std::function<void(int tile, const Scan&)> scan;
};

// Runs recurrent layers. A task takes one tile of one sequence through all of its tokens.
//
// A state cannot be cut back, so draft tokens go through a copy, and their inputs are kept. Those
// that prove right then go through the state itself.
class RecurrentRunner {
 public:
  RecurrentRunner(PagePool pages, ThreadPool& pool) : pages_(pages), pool_(pool) {}

  // Checks a layer, and returns its number.
  int admit(RecurrentLayer layer);
  // Called once a step. The batch must outlive the calls to run.
  void plan(const Batch& batch);
  void run(int layer);
  // It has a chunk for each of the last step's, with some of its drafts, from the first.
  void accept_drafts(const Batch& batch);
  Work work(int layer) const;

 private:
  void check(const Batch& batch) const;
  void advance(const RecurrentLayer& layer, int tile, const StateChunk& chunk, Rows x, Rows out,
               int thread);
  float* locate(const RecurrentLayer& layer, int tile, const std::vector<int>& pages) const;

  const PagePool pages_;
  ThreadPool& pool_;
  std::vector<RecurrentLayer> layers_;
  size_t state_pages_ = 0;
  const Batch* batch_ = nullptr;
  std::vector<Range> draft_rows_;    // each chunk's, in a layer's log
  std::deque<Scratch<float>> logs_;  // each layer's inputs for the last step's drafts
  size_t tile_floats_ = 0;           // the most
  Scratch<float> copies_;            // a tile for each thread
};

}  // namespace plancha
