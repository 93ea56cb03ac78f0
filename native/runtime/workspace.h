// What operations run on, and the checks and loops that they share.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>

#include "runtime/buffer.h"
#include "runtime/sparse_kv.h"
#include "runtime/weights.h"

namespace headrace {

constexpr Index kCheapRowsPerTask = 16;

using BufferRef = std::shared_ptr<const Buffer>;
using MatrixRef = std::shared_ptr<const Matrix>;
using VectorRef = std::shared_ptr<const Vector>;

struct Workspace {
  Workspace(std::shared_ptr<Device> device, std::vector<KvPool> pools, Index token_limit,
            std::shared_ptr<const SparseKv> sparse);

  Heads heads() const { return pools[0].heads(); }

  std::shared_ptr<Device> device;
  std::vector<KvPool> pools;               // for each group of layers
  std::shared_ptr<const SparseKv> sparse;  // or null. With it, the pools have no layers, and only number its pages
  Index token_limit;
  Buffer scratch;  // a row for each thread
  mutable Scratch operands[std::size(kOperandBytes)], addends, low_rank, summaries;
  mutable struct {
    Scratch index, scores, slots, numbers, units;
  } sparse_scratch;
  mutable std::mutex one_step;
};

using WorkspaceRef = std::shared_ptr<const Workspace>;

struct NormWeights {
  VectorRef weight;  // null for no norm
  float eps;

  Norm view() const { return {weight ? weight->data() : nullptr, eps}; }
};

void require_shape(const Workspace& space, const Buffer& buffer, Extent extent, Index width);
void require_size(const VectorRef& vector, Index size);
void require_packed(const Workspace& space, const Matrix& matrix, bool gated);

// The largest power of two, from `least` to `most`, that cuts `work` into enough tasks.
Index task_size(const Workspace& space, Index work, Index least, Index most);

// Calls `body(row, thread)` for each row. A task's worth of rows stays on the calling thread, and needs no barrier.
template <class Body>
void for_each_row(const Workspace& space, Index rows, Index rows_per_task, const Body& body) {
  space.device->pool.run(ceil_div(rows, rows_per_task), [&](Index task, int thread) {
    const Index end = std::min(rows, (task + 1) * rows_per_task);
    for (Index row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

}  // namespace headrace
