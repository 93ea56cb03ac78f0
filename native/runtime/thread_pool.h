#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/prefetch.h"

namespace headrace {

// Lets threads wait for a condition: they spin for a moment, and then sleep.
class Signal {
 public:
  template <class Condition>
  void await(Condition condition, Prefetcher& prefetcher);
  void notify();  // call after the condition has changed

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Runs parallel loops on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own range of consecutive tasks, which keeps its memory reads sequential, and then steals
// tasks from the far end of the other threads' ranges. A loop ends as soon as all its tasks are done. It does not wait
// for every worker to check in, so a worker that the OS has not scheduled, and that holds no task, delays nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Sets the weights that threads prefetch while they wait, during and after the next loops.
  void set_prefetch_hint(const PrefetchHint& hint);

  // Calls `body(task, thread)` for each task below `count`, and rethrows the first exception.
  template <class Body>
  void run(Index count, const Body& body) {
    if (count == 1) return body(0, 0);
    run(count, &body,
        [](const void* erased, Index task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, Index task, int thread);
  static constexpr int kCacheAlignment = 128;  // prevents false sharing

  struct alignas(8) Range {
    std::uint32_t begin, end;
  };
  struct alignas(kCacheAlignment) Share {
    std::atomic<Range> range;
  };

  void run(Index count, const void* body, Call call);
  void worker_loop(int thread);
  void run_tasks(int thread, Prefetcher& prefetcher);
  void execute(Index task, int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  Signal started_, finished_;

  // The current loop. A thread reads it only while it holds one of the loop's tasks.
  alignas(kCacheAlignment) const void* body_ = nullptr;
  Call call_ = nullptr;
  PrefetchHint prefetch_hint_;
  std::atomic<std::uint64_t> loops_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheAlignment) std::atomic<Index> unfinished_ = 0;
  alignas(kCacheAlignment) std::mutex loop_mutex_;
  PrefetchHint next_prefetch_hint_;
  Prefetcher caller_prefetcher_;
};

}  // namespace headrace
