#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "runtime/common.h"

namespace headrace {

constexpr Index kHugePage = 2 << 20;

// Zeroed memory that costs nothing until it is touched. It uses huge pages where the system has them.
class Mapping {
 public:
  explicit Mapping(Index bytes);

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(start_);
  }

  // Faults in the bytes from `start` to `end` without changing any, even if another thread is writing them.
  void prefault(Index start, Index end) const;

 private:
  std::shared_ptr<void> region_;
  std::byte* start_;
};

// Memory that grows to the largest size ever requested. Each `reserve` may invalidate the result of the previous one.
class Scratch {
 public:
  template <class T>
  T* reserve(Index count) {
    if (const Index bytes = count * sizeof(T); bytes > bytes_) {
      mapping_ = Mapping(2 * bytes);
      bytes_ = 2 * bytes;
    }
    return mapping_->as<T>();
  }

 private:
  std::optional<Mapping> mapping_;
  Index bytes_ = 0;
};

// Allocates zeroed memory for weights contiguously, so that small matrices share huge pages. Freeing an allocation
// returns the OS pages that lie wholly inside it to the system, and a mapping is unmapped with its last allocation.
class Arena {
 public:
  std::shared_ptr<std::byte> allocate(Index bytes);

 private:
  std::mutex mutex_;
  std::weak_ptr<Mapping> current_;
  Index used_ = 0, capacity_ = 0;
};

}  // namespace headrace
