// The memory and threads that operations run on, and the checks and loops that they share.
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

// Everything that a forward pass runs on apart from its weights and activations: the device, the KV pools and the
// scratch memory. Several passes can share one workspace, and `step_mutex` lets only one of them run at a time.
struct Workspace {
  Workspace(std::shared_ptr<Device> device, std::vector<KvPool> pools, Index max_tokens,
            std::shared_ptr<const SparseKv> sparse, std::shared_ptr<const StatePool> recurrent);

  std::shared_ptr<Device> device;
  std::vector<KvPool> pools;  // one for each cache group
  // This is null unless the model has sparse attention. The `SparseKv` then stores the KV of the cache groups that
  // sparse attention uses. Those cache groups still have an entry in `pools`, but it has no layers, and serves only to
  // check page numbers.
  std::shared_ptr<const SparseKv> sparse;
  // This is null unless the model has recurrent layers. Their cache group's entry in `pools` has no layers, and is
  // unused.
  std::shared_ptr<const StatePool> recurrent;
  Index max_tokens;
  Buffer scratch;  // a row for each thread
  mutable Scratch operands[std::size(kOperandBytes)], intermediates, lora, states;
  mutable struct {
    Scratch index, scores, slots, data, scales;
  } sparse_scratch;
  mutable std::mutex step_mutex;
};

using WorkspaceRef = std::shared_ptr<const Workspace>;

struct NormWeights {
  VectorRef weight;  // null for no norm
  float eps;

  Norm view() const { return {weight ? weight->data() : nullptr, eps}; }
};

void require_shape(const Workspace& workspace, const Buffer& buffer, RowKind row_kind, Index width);
void require_size(const VectorRef& vector, Index size);
void require_packed(const Workspace& workspace, const Matrix& matrix, bool gated);

// Returns how many items of `work` one task should take: the largest power of two from `min_size` to `max_size` that
// still gives each thread several tasks.
Index task_size(const Workspace& workspace, Index work, Index min_size, Index max_size);

// Calls `body(row, thread)` for each row. If the rows fit in one task, they run on the calling thread, with no barrier.
template <class Body>
void for_each_row(const Workspace& workspace, Index rows, Index rows_per_task, const Body& body) {
  workspace.device->pool.run(ceil_div(rows, rows_per_task), [&](Index task, int thread) {
    const Index end = std::min(rows, (task + 1) * rows_per_task);
    for (Index row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

}  // namespace headrace
