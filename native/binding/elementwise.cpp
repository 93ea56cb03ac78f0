// Binds the elementwise operations.
#include "binding/common.h"

namespace headrace {

void bind_elementwise(nb::module_& module) {
  nb::enum_<UngatedActivation>(module, "UngatedActivation")
      .value("gelu", UngatedActivation::kGelu)
      .value("gelu_tanh", UngatedActivation::kGeluTanh)
      .value("quick_gelu", UngatedActivation::kQuickGelu)
      .value("tanh", UngatedActivation::kTanh)
      .value("sigmoid", UngatedActivation::kSigmoid)
      .value("silu", UngatedActivation::kSilu)
      .value("relu2", UngatedActivation::kRelu2)
      .value("identity", UngatedActivation::kIdentity);
  nb::class_<Activate>(module, "Activate").def(nb::init<BufferRef, UngatedActivation, BufferRef>());
  nb::class_<ApplyGate>(module, "ApplyGate").def(nb::init<BufferRef, BufferRef, UngatedActivation, BufferRef>());
  nb::class_<ScaleAdd>(module, "ScaleAdd")
      .def(nb::init<BufferRef, VectorRef, BufferRef, BufferRef>(), required, required, optional, required);
  nb::class_<Clamp>(module, "Clamp").def(nb::init<BufferRef, VectorRef, BufferRef>());
  nb::class_<SliceColumns>(module, "SliceColumns").def(nb::init<BufferRef, Index, BufferRef>());
  nb::class_<ConcatColumns>(module, "ConcatColumns").def(nb::init<std::vector<BufferRef>, BufferRef>());
}

}  // namespace headrace
