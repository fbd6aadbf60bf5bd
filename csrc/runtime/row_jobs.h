// Sharing a few rows among many threads. Each row is cut into slices, and a task takes one slice
// through as many ops as it can before it needs what another has written.
#pragma once

#include <vector>

#include "kernels/api.h"

namespace plancha {

// How a row-wise op can be cut, and what it touches.
struct RowPieces {
  int width = 0;
  int columns = 0;  // of a piece, or 0 if the op takes only whole rows
  int reach = 1;    // a piece reads the whole of each such run of its input that it overlaps
  const float* inputs[2] = {};
  const float* out = nullptr;
  int cost = 1;  // of a column, against a norm's

  int count() const { return ceil_div(width, columns); }
  bool reads_across() const { return columns % reach != 0; }
  Range slice(int index, int slices) const;
};

// One way to cut a run of ops.
class RowCut {
 public:
  void add(const RowPieces& op);

  const RowPieces& op(int index) const { return ops_[index]; }
  // The runs of ops that have no barrier between them.
  const std::vector<Range>& jobs() const { return jobs_; }
  int most_slices() const;
  // Of the longest slice of a row.
  double cost(int slices) const;

 private:
  std::vector<RowPieces> ops_;
  std::vector<Range> jobs_;
};

class RowJobs {
 public:
  struct Plan {
    const RowCut* cut;  // null if rows stay whole
    int slices;
  };

  void add(const RowPieces& op);
  // The cut that should be fastest, with what its barriers cost.
  Plan plan(int rows, int threads, int barrier_columns) const;

 private:
  // Cutting within a head makes more tasks, but a barrier between a norm, RoPE and the cache.
  RowCut by_head_, within_heads_;
  bool can_cut_ = true;
  double cost_ = 0;  // of a whole row
};

}  // namespace plancha
