#include "runtime/thread_pool.h"

#include <chrono>
#include <numeric>

#include "runtime/profile.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace plancha {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps, short enough to cost nothing when idle.
constexpr auto kStayAwake = std::chrono::milliseconds(2);
constexpr int kSpinsBeforeYielding = 256;
// Shorter than a reader notices, and far longer than refilling the caches takes.
constexpr auto kTurn = std::chrono::milliseconds(20);

#ifdef __x86_64__
constexpr uint64_t kFloatMode = 0x9fc0;  // flush to zero, denormals are zero, no traps
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFloatMode = 1 << 24;  // flush to zero
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFloatMode = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Whether `ready` came true before it was time to sleep.
template <class Ready>
bool poll(Ready ready) {
  for (int spin = 0; spin < kSpinsBeforeYielding; ++spin) {
    if (ready()) return true;
    relax();
  }
  for (const auto deadline = Clock::now() + kStayAwake; Clock::now() < deadline;) {
    if (ready()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace

KernelFloatMode::KernelFloatMode() : saved_(float_mode()) { set_float_mode(kFloatMode); }
KernelFloatMode::~KernelFloatMode() { set_float_mode(saved_); }

ThreadPool::ThreadPool(std::vector<Placement> threads, bool is_simulated)
    : placements_(std::move(threads)), is_simulated_(is_simulated), shares_(placements_.size()) {
  boundaries_.push_back(0);
  for (int thread = 0; thread < size(); ++thread) {
    boundaries_.push_back(boundaries_.back() + placements_[thread].speed);
    nodes_ += thread > 0 && placements_[thread].node != placements_[thread - 1].node;
  }
  for (double& boundary : boundaries_) boundary /= boundaries_.back();
  try {
    for (int thread = 1; thread < size() && !is_simulated; ++thread)
      workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::Turn::Ticket::wait() {
  number = pool.next_ticket_++;
  for (uint32_t served; (served = pool.served_ticket_) != number;) pool.served_ticket_.wait(served);
  began = Clock::now();
}

void ThreadPool::Turn::Ticket::leave() {
  ++pool.served_ticket_;
  pool.served_ticket_.notify_all();
}

void ThreadPool::Turn::give_way() {
  const uint32_t next = ticket_.pool.next_ticket_.load(std::memory_order_relaxed);
  if (next == ticket_.number + 1 || Clock::now() - ticket_.began < kTurn) return;
  ticket_.leave();
  ticket_.wait();
}

void ThreadPool::stop() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::launch(int tasks, const void* body, Call call) {
  if (tasks == 0) return;
  if (is_simulated_) return simulate(tasks, body, call);
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return int32_t(tasks * boundaries_[thread] + 0.5); };
  for (int thread = 0; thread < size(); ++thread)
    shares_[thread].unclaimed.store({boundary(thread), boundary(thread + 1)},
                                    std::memory_order_release);
  ++job_;
  job_.notify_all();
  work(0);
  while (!poll([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::simulate(int tasks, const void* body, Call call) {
  std::vector<double>& times = task_times_.emplace_back(tasks);
  // With no gaps between the tasks, or reading the clock would count as serial work.
  const Stopwatch stopwatch;
  for (int task = 0; task < tasks; ++task) {
    call(body, task, 0);
    times[task] = stopwatch.seconds();
  }
  std::adjacent_difference(times.begin(), times.end(), times.begin());
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<Span>& unclaimed = shares_[(thread + offset) % size()].unclaimed;
    const bool own = offset == 0;
    for (Span span = unclaimed.load(); span.begin < span.end;) {
      const Span rest = own ? Span{span.begin + 1, span.end} : Span{span.begin, span.end - 1};
      if (!unclaimed.compare_exchange_weak(span, rest)) continue;
      call_(body_, own ? span.begin : rest.end, thread);
      ++done;
      span = unclaimed.load();
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const ScopedAffinity affinity(placements_[thread].cpus);
  const KernelFloatMode mode;
  for (uint32_t seen = 0;;) {
    if (!poll([&] { return job_.load() != seen; })) job_.wait(seen);
    seen = job_.load();
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace plancha
