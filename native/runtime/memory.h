#pragma once

#include <memory>
#include <mutex>

#include "runtime/common.h"

namespace headrace {

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Mapping {
 public:
  explicit Mapping(Index bytes);

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(start_);
  }

 private:
  std::shared_ptr<void> region_;
  std::byte* start_;
};

// Lays weights end to end, so that small matrices share huge pages. A mapping is freed with its last allocation.
class Arena {
 public:
  std::shared_ptr<std::byte> allocate(Index bytes);

 private:
  std::mutex mutex_;
  std::weak_ptr<Mapping> current_;
  Index used_ = 0, capacity_ = 0;
};

}  // namespace headrace
