#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/api.h"
#include "runtime/affinity.h"

namespace plancha {

// Gives a thread the float mode that the kernels need, whatever other libraries have set:
// round to nearest, and flush subnormals, which some CPUs take a hundred cycles over.
class KernelFloatMode {
 public:
  KernelFloatMode();
  ~KernelFloatMode();

 private:
  uint64_t saved_ = 0;
};

// One of some nearly equal runs that `total` things are cut into.
inline Range share_of(int total, int index, int shares) {
  return {int(int64_t(total) * index / shares), int(int64_t(total) * (index + 1) / shares)};
}

// Likewise, but cut only at multiples of `piece`.
inline Range share_in_pieces(int total, int piece, int index, int shares) {
  const Range pieces = share_of(ceil_div(total, piece), index, shares);
  return {pieces.begin * piece, std::min(pieces.end * piece, total)};
}

// Where a thread runs. topology.py chooses these.
struct Placement {
  std::vector<int> cpus = {};  // that it may run on; any, if there are none
  int node = 0;
  float speed = 1;  // against the other threads'
};

// Runs numbered tasks on the calling thread and its workers.
//
// Each thread starts on its own run of consecutive tasks, so that it reads memory as one stream,
// and then takes from the ends of the others' runs. A job waits for tasks, never for threads:
// a worker that has lost its core to the HTTP server holds up only the task it is in.
class ThreadPool {
 public:
  // The threads of a node must be consecutive. A simulated pool has its jobs cut up for them all,
  // but the caller runs every task, and times it.
  explicit ThreadPool(std::vector<Placement> threads, bool is_simulated = false);
  explicit ThreadPool(int threads) : ThreadPool(std::vector<Placement>(threads)) {}
  ~ThreadPool();

  int size() const { return int(shares_.size()); }
  int nodes() const { return nodes_; }

  // Makes the caller the pool's first thread for a while, so that several can share the pool.
  // Callers get their turns in the order that they ask.
  class Turn {
   public:
    explicit Turn(ThreadPool& pool) : ticket_(pool), affinity_(pool.placements_[0].cpus) {}

    // Between jobs: goes to the back of the line, if there is one and this turn has been long.
    void give_way();

   private:
    struct Ticket {
      explicit Ticket(ThreadPool& pool) : pool(pool) { wait(); }
      Ticket(const Ticket&) = delete;
      ~Ticket() { leave(); }
      void wait();
      void leave();

      ThreadPool& pool;
      uint32_t number;
      std::chrono::steady_clock::time_point began;
    };

    Ticket ticket_;
    ScopedAffinity affinity_;
    KernelFloatMode mode_;
  };

  // The seconds that each task of each simulated job has taken since the last call.
  std::vector<std::vector<double>> take_task_times() { return std::exchange(task_times_, {}); }

  // Calls body(task, thread) for each task, and returns when all are done. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(0, 0);
    launch(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(8) Span {
    int32_t begin, end;
  };
  // Two lines apart, as CPUs fetch lines in pairs.
  struct alignas(128) Share {
    std::atomic<Span> unclaimed{Span{0, 0}};
  };

  void launch(int tasks, const void* body, Call call);
  void simulate(int tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  const std::vector<Placement> placements_;
  const bool is_simulated_;
  int nodes_ = 1;
  std::vector<double> boundaries_;  // of the threads' runs, as shares of a job
  std::vector<std::vector<double>> task_times_;
  std::atomic<uint32_t> next_ticket_{0}, served_ticket_{0};
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only while holding a task, which keeps the job from ending.
  alignas(128) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> job_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace plancha
