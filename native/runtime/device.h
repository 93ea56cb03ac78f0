#pragma once

#include "runtime/instruction_sets.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace headrace {

// What weights and compiled models share: an instruction set's kernels, the thread pool and the memory for weights.
struct Device {
  Device(std::string_view instruction_set, int threads) : kernels(kernels_named(instruction_set)), pool(threads) {}

  const Kernels& kernels;
  Arena arena;
  ThreadPool pool;
};

}  // namespace headrace
