// Binds recurrent layers and their state slots.
#include "binding/common.h"

namespace headrace {
namespace {

// Returns a NumPy view of the state slots, [slots, groups of heads, bytes], which keeps the pool alive.
nb::ndarray<nb::numpy, std::uint8_t> bytes_of(const StatePool& pool) {
  const auto size = [](Index count) { return static_cast<std::size_t>(count); };
  return {pool.data(), {size(pool.slots()), size(pool.shape().groups), size(pool.group_floats()) * sizeof(float)}};
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  nb::enum_<RecurrentKind>(module, "RecurrentKind")
      .value("short_conv", RecurrentKind::kShortConv)
      .value("gated_delta_net", RecurrentKind::kGatedDeltaNet)
      .value("mamba2", RecurrentKind::kMamba2);
  nb::class_<StateShape>(module, "StateShape").def(nb::init<RecurrentKind, Index, Index, Index, Index, Index>());
  nb::class_<StatePool>(module, "StatePool")
      .def(nb::init<Index, Index, StateShape, Index, Index, Index>())
      .def("slots", bytes_of, nb::rv_policy::reference_internal);
  nb::class_<Recurrent>(module, "Recurrent")
      .def(nb::init<BufferRef, BufferRef, Index, VectorRef, VectorRef, VectorRef, VectorRef, VectorRef, NormWeights,
                    float, float, BufferRef>(),
           required, optional, required, required, optional, optional, optional, optional, required, required, required,
           required);
}

}  // namespace headrace
