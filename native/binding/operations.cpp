// Binds the operations of a forward pass, and the buffers and KV pools that they use.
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

// Wraps a Python all-reduce, which takes a memoryview, for a thread that does not hold the GIL.
std::function<void(std::span<float>)> with_gil(std::function<void(nb::handle)> reduce) {
  if (!reduce) return {};
  return [reduce](std::span<float> values) {
    const nb::gil_scoped_acquire locked;
    reduce(view_memory(std::as_writable_bytes(values)));
  };
}

void init_all_reduce(AllReduce* self, BufferRef input, std::function<void(nb::handle)> reduce, BufferRef residual,
                     BufferRef output) {
  new (self) AllReduce{input, with_gil(reduce), residual, output};
}

void init_qk_norm(QkNorm* self, BufferRef input, NormWeights query_norm, NormWeights key_norm, float query_factor,
                  float key_factor, std::function<void(nb::handle)> reduce, BufferRef output) {
  new (self) QkNorm{input, query_norm, key_norm, query_factor, key_factor, with_gil(reduce), output};
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::enum_<RowKind>(module, "RowKind").value("tokens", RowKind::kTokens).value("logits", RowKind::kLogits);
  nb::class_<Buffer>(module, "Buffer").def(nb::init<Index, Index, RowKind>());
  nb::class_<HeadShape>(module, "HeadShape").def(nb::init<Index, Index, Index, Index>());
  nb::class_<KvPool>(module, "KvPool")
      .def(nb::init<Index, HeadShape, Index, bool, Index>())
      .def("read", read_pages)
      .def("write", write_pages)
      .def_prop_ro("head_bytes", &KvPool::head_bytes);
  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<std::shared_ptr<Device>, std::vector<KvPool>, Index, std::shared_ptr<const SparseKv>,
                    std::shared_ptr<const StatePool>>(),
           required, required, required, optional, optional);
  nb::class_<KvLayer>(module, "KvLayer").def(nb::init<Index, Index>());
}

void bind_moe(nb::module_& module) {
  nb::enum_<MoeScoring>(module, "MoeScoring")
      .value("softmax", MoeScoring::kSoftmax)
      .value("sigmoid", MoeScoring::kSigmoid);
  nb::class_<MoeRouting>(module, "MoeRouting")
      .def(nb::init<Index, MoeScoring, bool, float, VectorRef, Index, Index, VectorRef>(), required, required, required,
           required, optional, required, required, optional);
  nb::class_<Expert>(module, "Expert")
      .def(nb::init<MatrixRef, MatrixRef, VectorRef, VectorRef>(), required, required, optional, optional);
  nb::class_<MoeWeights>(module, "MoeWeights").def(nb::init<std::vector<Expert>, MoeRouting, ExpertActivation>());
  nb::class_<FusedMoe>(module, "FusedMoe")
      .def(nb::init<BufferRef, BufferRef, std::shared_ptr<const MoeWeights>, BufferRef, BufferRef>(), required,
           required, required, optional, required);
}

void bind_operations(nb::module_& module) {
  nb::enum_<GatedActivation>(module, "GatedActivation")
      .value("none", GatedActivation::kNone)
      .value("silu", GatedActivation::kSilu)
      .value("gelu_tanh", GatedActivation::kGeluTanh)
      .value("clamped", GatedActivation::kClamped);
  nb::class_<NormWeights>(module, "Norm").def(nb::init<>()).def(nb::init<VectorRef, float>());
  nb::class_<Embed>(module, "Embed")
      .def(nb::init<MatrixRef, float, std::optional<Index>, BufferRef>(), optional, required, optional, required);
  nb::class_<DeepStackFeatures>(module, "DeepStackFeatures").def(nb::init<Index, BufferRef>());
  nb::class_<RmsNorm>(module, "RmsNorm")
      .def(nb::init<BufferRef, NormWeights, BufferRef, BufferRef>(), required, required, optional, required);
  nb::class_<Reorder>(module, "Reorder").def(nb::init<BufferRef, VectorRef, BufferRef>());
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<BufferRef, MatrixRef, GatedActivation, VectorRef, BufferRef, BufferRef>(), required, required,
           required, optional, optional, required);
  nb::class_<HeadLinear>(module, "HeadLinear").def(nb::init<BufferRef, MatrixRef, BufferRef>());
  nb::class_<RopeCosSin>(module, "RopeCosSin").def(nb::init<VectorRef, float, std::vector<Index>, BufferRef>());
  nb::class_<RopeStore>(module, "RopeStore")
      .def(nb::init<BufferRef, BufferRef, BufferRef, KvLayer, NormWeights, NormWeights, NormWeights, bool, BufferRef>(),
           required, optional, required, required, required, required, required, required, required);
  nb::class_<QkNorm>(module, "QkNorm")
      .def("__init__", init_qk_norm, required, required, required, required, required, optional, required);
  nb::class_<ScaleByPosition>(module, "ScaleByPosition").def(nb::init<BufferRef, float, Index, BufferRef>());
  nb::class_<DistanceRule>(module, "DistanceRule")
      .def(nb::init<>())
      .def(nb::init<Index, VectorRef, std::vector<Index>>(), required, optional, required);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<BufferRef, KvLayer, float, float, VectorRef, Index, bool, DistanceRule, BufferRef>(), required,
           required, required, required, optional, required, required, required, required);
  nb::class_<SelectLogitsRows>(module, "SelectLogitsRows").def(nb::init<BufferRef, BufferRef>());
  nb::class_<AllReduce>(module, "AllReduce").def("__init__", init_all_reduce, required, required, optional, required);
  nb::enum_<TokenProperty>(module, "TokenProperty")
      .value("position", TokenProperty::kPosition)
      .value("type", TokenProperty::kType);
  nb::class_<AddEmbedding>(module, "AddEmbedding").def(nb::init<BufferRef, MatrixRef, TokenProperty, BufferRef>());
  nb::class_<LayerNorm>(module, "LayerNorm").def(nb::init<BufferRef, NormWeights, VectorRef, BufferRef>());
  nb::class_<MeanRows>(module, "MeanRows").def(nb::init<BufferRef, BufferRef>());
}

}  // namespace headrace
