#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/foresight.h"

namespace headrace {

// Lets threads wait for a condition: they spin for a moment, and then sleep.
class Signal {
 public:
  template <class Condition>
  void await(Condition holds, Fetcher& meanwhile);
  void notify();  // after the condition has changed

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Runs loops on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own run of consecutive tasks, which keeps its reads sequential, and then takes tasks from
// the far end of the others' runs. A loop ends when its tasks have, so nobody waits for a worker that has no core.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // For the waits during and after the next loops.
  void foresee(const Foresight& foresight);

  // Calls `body(task, thread)` for each task below `count`, and rethrows the first exception.
  template <class Body>
  void run(Index count, const Body& body) {
    if (count == 1) return body(0, 0);
    run(count, &body,
        [](const void* erased, Index task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, Index task, int thread);
  static constexpr int kApart = 128;  // keeps what different threads write off each other's cache lines

  struct alignas(8) Range {
    std::uint32_t begin, end;
  };
  struct alignas(kApart) Share {
    std::atomic<Range> range;
  };

  void run(Index count, const void* body, Call call);
  void serve(int thread);
  void work(int thread, Fetcher& fetcher);
  void execute(Index task, int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  Signal started_, finished_;

  // A thread reads the loop only while it holds one of its tasks.
  alignas(kApart) const void* body_ = nullptr;
  Call call_ = nullptr;
  Foresight foresight_;
  std::atomic<std::uint64_t> loops_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(kApart) std::atomic<Index> unfinished_ = 0;
  alignas(kApart) std::mutex one_loop_;
  Foresight next_foresight_;
  Fetcher callers_fetcher_;
};

}  // namespace headrace
