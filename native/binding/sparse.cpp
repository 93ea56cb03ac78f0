// Binds sparse attention and its KV cache.
#include "binding/common.h"

namespace headrace {
namespace {

// Returns a NumPy view of a pool, [pages, layers, slots of a page, bytes], which keeps the pool alive.
template <const SlotPool SparseKv::* pool>
nb::ndarray<nb::numpy, std::uint8_t> bytes_of(const SparseKv& kv) {
  const SlotPool& slots = kv.*pool;
  const auto size = [](Index count) { return static_cast<std::size_t>(count); };
  return {slots.start(0), {size(slots.pages()), size(slots.layers()), size(kPageTokens), size(slots.slot_bytes())}};
}

}  // namespace

void bind_sparse(nb::module_& module) {
  nb::class_<Indexer>(module, "Indexer").def(nb::init<Index, Index, Index>());
  nb::class_<SparseKv>(module, "SparseKv")
      .def(nb::init<Index, HeadShape, Indexer, Index, Index, Index, Index, Index>())
      .def("latent", bytes_of<&SparseKv::latent>, nb::rv_policy::reference_internal)
      .def("index", bytes_of<&SparseKv::index>, nb::rv_policy::reference_internal)
      .def("device", bytes_of<&SparseKv::device>, nb::rv_policy::reference_internal)
      .def("take_misses", &SparseKv::take_misses);
  nb::class_<SparseRopeStore>(module, "SparseRopeStore")
      .def(nb::init<BufferRef, BufferRef, BufferRef, Index, NormWeights, BufferRef>());
  nb::class_<SparseAttention>(module, "SparseAttention")
      .def(nb::init<BufferRef, BufferRef, BufferRef, Index, float, BufferRef>());
}

}  // namespace headrace
