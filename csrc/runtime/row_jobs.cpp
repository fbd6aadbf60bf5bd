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
  return (writes_for(a, b) && (!are_aligned || b.reads_across())) ||
         (writes_for(b, a) && (!are_aligned || a.reads_across()));
}

}  // namespace

Range RowPieces::slice(int index, int slices) const {
  return share_in_pieces(width, columns, index, slices);
}

void RowCut::add(const RowPieces& op) {
  const int index = int(ops_.size());
  const auto is_in_the_way = [&](const RowPieces& earlier) { return needs_barrier(earlier, op); };
  if (jobs_.empty() || std::any_of(ops_.begin() + jobs_.back().begin, ops_.end(), is_in_the_way))
    jobs_.push_back({index, index});
  ++jobs_.back().end;
  ops_.push_back(op);
}

int RowCut::most_slices() const { return std::ranges::max(ops_, {}, &RowPieces::count).count(); }

double RowCut::cost(int slices) const {
  double total = 0;
  for (const RowPieces& op : ops_)
    total += double(ceil_div(op.count(), slices)) * op.columns * op.cost;
  return total;
}

void RowJobs::add(const RowPieces& op) {
  can_cut_ &= op.columns > 0;
  if (!can_cut_) return;
  cost_ += double(op.width) * op.cost;
  within_heads_.add(op);
  RowPieces coarser = op;
  if (op.reach <= kMaxHeadDim) coarser.columns = std::max(op.columns, op.reach);
  by_head_.add(coarser);
}

RowJobs::Plan RowJobs::plan(int rows, int threads, int barrier_columns) const {
  Plan best = {nullptr, 1};
  if (!can_cut_ || threads < 2 * rows) return best;
  const double barrier = barrier_columns * (1 + threads / kDoublingThreads);
  // Several whole rows are a job already, while one needs no other thread.
  double least = cost_ + (rows > 1) * barrier;
  // With few threads this usually settles it, and by now the cuts have left the cache.
  if (cost_ / (threads / rows) + barrier >= least) return best;
  for (const RowCut* cut : {&by_head_, &within_heads_}) {
    const int slices = std::min(threads / rows, cut->most_slices());
    const double cost = cut->cost(slices) + double(cut->jobs().size()) * barrier;
    if (cost < least) best = {cut, slices}, least = cost;
  }
  return best;
}

}  // namespace plancha
