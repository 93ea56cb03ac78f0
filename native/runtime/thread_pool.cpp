#include "runtime/thread_pool.h"

#include <chrono>
#include <utility>

namespace headrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxThreads = 4096;
// A spinning thread yields after this many pauses, which take about 10 microseconds. That outlasts most gaps between
// two parallel loops, which matters because a loop that begins during a yield starts late.
constexpr int kPausesPerYield = 512;
// How long a thread spins before it sleeps: longer than the gap between two steps. In a virtual machine a sleeping core
// is handed to another guest, and getting it back can take milliseconds.
constexpr auto kSpinTimeout = std::chrono::milliseconds(20);

void pause_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

template <class Condition>
void Signal::await(Condition condition, Prefetcher& prefetcher) {
  if (condition()) return;
  const auto deadline = Clock::now() + kSpinTimeout;
  do {
    for (int i = 0; i < kPausesPerYield; ++i) {
      if (condition()) return;
      prefetcher.prefetch_some();
      pause_core();
    }
    // The thread that we wait for may be waiting for this core.
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, condition);
  --sleepers_;
}

void Signal::notify() {
  if (sleepers_ == 0) return;
  // Taking the lock waits for any thread that has seen the old state and is not yet asleep.
  std::unique_lock{mutex_}.unlock();
  wake_.notify_all();
}

ThreadPool::ThreadPool(int threads) : caller_prefetcher_(0, threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be between 1 and 4096");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { worker_loop(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::set_prefetch_hint(const PrefetchHint& hint) {
  const std::lock_guard lock(loop_mutex_);
  next_prefetch_hint_ = hint;
}

void ThreadPool::run(Index count, const void* body, Call call) {
  if (count == 0) return;
  const std::lock_guard lock(loop_mutex_);
  body_ = body;
  call_ = call;
  prefetch_hint_ = next_prefetch_hint_;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return static_cast<std::uint32_t>(ceil_div(count * thread, threads())); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].range.store({boundary(thread), boundary(thread + 1)}, std::memory_order_release);
  }
  ++loops_;
  started_.notify();
  run_tasks(0, caller_prefetcher_);
  finished_.await([&] { return unfinished_ == 0; }, caller_prefetcher_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::worker_loop(int thread) {
  Prefetcher prefetcher(thread, threads());
  for (std::uint64_t seen = 0;;) {
    started_.await([&] { return loops_ != seen; }, prefetcher);
    seen = loops_;
    if (stopping_) return;
    run_tasks(thread, prefetcher);
  }
}

void ThreadPool::run_tasks(int thread, Prefetcher& prefetcher) {
  Index done = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<Range>& share = shares_[(thread + i) % threads()].range;
    for (Range range = share; range.begin < range.end;) {
      // The first share (i == 0) is the thread's own, and it takes tasks from the front. It steals from the back.
      const Range rest = i == 0 ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (!share.compare_exchange_weak(range, rest)) continue;
      execute(i == 0 ? range.begin : rest.end, thread);
      ++done;
      range = rest;
    }
  }
  if (done == 0) return;
  prefetcher.set_hint(prefetch_hint_);
  if (unfinished_.fetch_sub(done) == done) finished_.notify();
}

void ThreadPool::execute(Index task, int thread) {
  try {
    call_(body_, task, thread);
  } catch (...) {
    const std::lock_guard lock(failure_mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

}  // namespace headrace
