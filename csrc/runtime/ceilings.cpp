#include "runtime/ceilings.h"

#include <algorithm>
#include <atomic>

#include "runtime/profile.h"

namespace plancha {
namespace {

// The best of several runs. `work` returns how much it did.
template <class Work>
double best_rate(ThreadPool& pool, Work work) {
  double best = 0;
  for (int run = 0; run < 16; ++run) {
    std::atomic<int64_t> done = 0;
    const Stopwatch stopwatch;
    pool.run(pool.size(), [&](int task, int) { done += work(task); });
    best = std::max(best, double(done) / stopwatch.seconds());
  }
  return best;
}

}  // namespace

Ceilings measure_ceilings(const Kernels& kernels, ThreadPool& pool, const std::byte* memory,
                          size_t size) {
  constexpr int kRounds = 4 << 20;
  const size_t share = size / pool.size() / 64 * 64;
  double bytes = 0;
  for (int streams : {1, 4, 8})
    bytes = std::max(bytes, best_rate(pool, [&](int task) {
                       return kernels.read(memory + task * share, share, streams);
                     }));
  return {bytes, best_rate(pool, [&](int) { return kernels.spin_integers(kRounds); }),
          best_rate(pool, [&](int) { return kernels.spin_floats(kRounds); })};
}

}  // namespace plancha
