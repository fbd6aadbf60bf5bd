// Sharing a few rows among many threads. Each row is cut into slices, and a task takes one slice
// through as many ops as it can before it needs what another has written.
#pragma once

#include <vector>

#include "kernels/api.h"

namespace plancha {

// How a row-wise op can be cut, and what it touches.
struct RowPieces {
  int width = 0;
  int columns = 0;            // of a piece, or 0 if the op takes only whole rows
  bool reads_across = false;  // whether a piece needs the whole of its input
  const float* inputs[2] = {};
  const float* out = nullptr;
  int cost = 1;  // of a column, against a norm's

  Range slice(int index, int slices) const;
};

class RowJobs {
 public:
  void add(const RowPieces& op);

  // How many to cut each row into. It is 1 unless they save more than their barriers cost.
  int slices(int rows, int threads, int barrier_columns) const;
  // The runs of ops that have no barrier between them.
  const std::vector<Range>& jobs() const { return jobs_; }

 private:
  std::vector<RowPieces> ops_;
  std::vector<Range> jobs_;
  bool can_cut_ = true;
  int most_pieces_ = 1;
  double cost_ = 0;
};

}  // namespace plancha
