#include "runtime/row_jobs.h"

#include <algorithm>

#include "runtime/thread_pool.h"

namespace plancha {
namespace {

// A barrier moves a cache line for each thread. With this many, that doubles its cost.
constexpr double kDoublingThreads = 16;

bool writes_for(const RowPieces& writer, const RowPieces& other) {
  return writer.out && (writer.out == other.out || std::ranges::count(other.inputs, writer.out));
}

bool needs_barrier(const RowPieces& a, const RowPieces& b) {
  const bool are_aligned = a.width == b.width && a.columns == b.columns;
  return (writes_for(a, b) && (!are_aligned || b.reads_across)) ||
         (writes_for(b, a) && (!are_aligned || a.reads_across));
}

}  // namespace

Range RowPieces::slice(int index, int slices) const {
  const Range pieces = share_of(ceil_div(width, columns), index, slices);
  return {pieces.begin * columns, std::min(pieces.end * columns, width)};
}

void RowJobs::add(const RowPieces& op) {
  const int index = int(ops_.size());
  const auto is_in_the_way = [&](const RowPieces& earlier) { return needs_barrier(earlier, op); };
  if (jobs_.empty() || std::any_of(ops_.begin() + jobs_.back().begin, ops_.end(), is_in_the_way))
    jobs_.push_back({index, index});
  ++jobs_.back().end;
  ops_.push_back(op);
  can_cut_ &= op.columns > 0;
  if (can_cut_) most_pieces_ = std::max(most_pieces_, ceil_div(op.width, op.columns));
  cost_ += double(op.width) * op.cost;
}

int RowJobs::slices(int rows, int threads, int barrier_columns) const {
  const int slices = std::min(threads / rows, most_pieces_);
  if (!can_cut_ || slices < 2) return 1;
  // Several whole rows are a job already, while one needs no other thread.
  const int barriers = int(jobs_.size()) - (rows > 1);
  const double lost = double(barriers) * barrier_columns * (1 + threads / kDoublingThreads);
  return cost_ - cost_ / slices > lost ? slices : 1;
}

}  // namespace plancha
