// The operations of a pass, and the memory that they run on.
#include "binding/common.h"

namespace headrace {
namespace {

void read_pages(const KvPool& pool, Indices pages, Index tokens, Output<std::uint8_t> bytes) {
  const nb::gil_scoped_release unlocked;
  pool.read(span_of(pages), tokens, span_of(bytes));
}

void write_pages(const KvPool& pool, Indices pages, Array<std::uint8_t, 3> bytes) {
  const nb::gil_scoped_release unlocked;
  pool.write(span_of(pages), span_of(bytes));
}

void sum_ranks(SumRanks* self, BufferRef input, std::function<void(nb::handle)> total, BufferRef residual,
               BufferRef output) {
  const auto call = [total](std::span<float> values) {
    const nb::gil_scoped_acquire locked;
    total(view_memory(std::as_writable_bytes(values)));
  };
  new (self) SumRanks{input, call, residual, output};
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::enum_<Extent>(module, "Extent").value("tokens", Extent::kTokens).value("logits_requests", Extent::kReadouts);
  nb::class_<Buffer>(module, "Buffer").def(nb::init<Index, Index, Extent>());
  nb::class_<Heads>(module, "Heads").def(nb::init<Index, Index, Index, Index>());
  nb::class_<KvPool>(module, "KvPool")
      .def(nb::init<Index, Heads, Index, bool, Index>())
      .def("read", read_pages)
      .def("write", write_pages)
      .def_prop_ro("head_bytes", &KvPool::head_bytes);
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<std::shared_ptr<Device>, std::vector<KvPool>, Index, std::shared_ptr<const SparseKv>>(), needed,
           needed, needed, optional);
  nb::class_<KvLayer>(module, "KvLayer").def(nb::init<Index, Index>());
}

void bind_experts(nb::module_& module) {
  nb::enum_<Scoring>(module, "Scoring").value("softmax", Scoring::kSoftmax).value("sigmoid", Scoring::kSigmoid);
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<Index, Scoring, bool, float, VectorRef, Index, Index>(), needed, needed, needed, needed, optional,
           needed, needed);
  nb::class_<Expert>(module, "Expert")
      .def(nb::init<MatrixRef, MatrixRef, VectorRef, VectorRef>(), needed, needed, optional, optional);
  nb::class_<Mixture>(module, "Mixture").def(nb::init<std::vector<Expert>, Routing, Activation>());
  nb::class_<Mix>(module, "Mix")
      .def(nb::init<BufferRef, BufferRef, std::shared_ptr<const Mixture>, BufferRef, BufferRef>(), needed, needed,
           needed, optional, needed);
}

void bind_operations(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("clamped", Activation::kClamped);
  nb::class_<NormWeights>(module, "Norm").def(nb::init<>()).def(nb::init<VectorRef, float>());
  nb::class_<Embed>(module, "Embed").def(nb::init<MatrixRef, float, BufferRef>(), optional, needed, needed);
  nb::class_<RmsNorm>(module, "RmsNorm")
      .def(nb::init<BufferRef, NormWeights, BufferRef, BufferRef>(), needed, needed, optional, needed);
  nb::class_<Reorder>(module, "Reorder").def(nb::init<BufferRef, VectorRef, BufferRef>());
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<BufferRef, MatrixRef, Activation, VectorRef, BufferRef, BufferRef>(), needed, needed, needed,
           optional, optional, needed);
  nb::class_<HeadLinear>(module, "HeadLinear").def(nb::init<BufferRef, MatrixRef, BufferRef>());
  nb::class_<Turns>(module, "Turns").def(nb::init<VectorRef, float, std::vector<Index>, BufferRef>());
  nb::class_<RopeStore>(module, "RopeStore")
      .def(nb::init<BufferRef, BufferRef, BufferRef, KvLayer, NormWeights, NormWeights, BufferRef>(), needed, optional,
           needed, needed, needed, needed, needed);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<BufferRef, KvLayer, float, float, VectorRef, Index, BufferRef>(), needed, needed, needed, needed,
           optional, needed, needed);
  nb::class_<ReadoutRows>(module, "ReadoutRows").def(nb::init<BufferRef, BufferRef>());
  nb::class_<SumRanks>(module, "SumRanks").def("__init__", sum_ranks, needed, needed, optional, needed);
  nb::enum_<Curve>(module, "Curve")
      .value("gelu", Curve::kGelu)
      .value("gelu_tanh", Curve::kGeluTanh)
      .value("quick_gelu", Curve::kQuickGelu)
      .value("tanh", Curve::kTanh);
  nb::enum_<TokenProperty>(module, "TokenProperty")
      .value("position", TokenProperty::kPosition)
      .value("type", TokenProperty::kType);
  nb::class_<AddEmbedding>(module, "AddEmbedding").def(nb::init<BufferRef, MatrixRef, TokenProperty, BufferRef>());
  nb::class_<LayerNorm>(module, "LayerNorm").def(nb::init<BufferRef, NormWeights, VectorRef, BufferRef>());
  nb::class_<Activate>(module, "Activate").def(nb::init<BufferRef, Curve, BufferRef>());
  nb::class_<MeanRows>(module, "MeanRows").def(nb::init<BufferRef, BufferRef>());
}

}  // namespace headrace
