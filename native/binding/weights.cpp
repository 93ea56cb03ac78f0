// Binds the device and packed weights.
#include "binding/common.h"

namespace headrace {
namespace {

using Bytes = Array<std::uint8_t, 2>;

std::span<const std::byte> bytes(const std::optional<Bytes>& array) {
  return array ? std::as_bytes(span_of(*array)) : std::span<const std::byte>();
}

// The result points into the arrays, and is valid as long as they are.
HostMatrix view_matrix(Format format, const Bytes& values, const std::optional<Bytes>& scales = {},
                       const std::optional<Bytes>& offsets = {}) {
  const Index value_bytes = std::max<Index>(1, layout_of(format).bits / 8);
  const auto outputs = static_cast<Index>(values.shape(0)), inputs = static_cast<Index>(values.shape(1)) / value_bytes;
  return {format, outputs, inputs, std::as_bytes(span_of(values)), bytes(scales), bytes(offsets)};
}

void init_packed_weight(PackedWeight* self, Device& device, Format format, Bytes values, std::optional<Bytes> scales,
                        std::optional<Bytes> offsets) {
  const HostMatrix source = view_matrix(format, values, scales, offsets);
  const nb::gil_scoped_release unlocked;
  new (self) PackedWeight(device, source);
}

void init_superblocks(PackedWeight* self, Device& device, Format format, Index inputs, Bytes codes,
                      std::optional<Bytes> signs, Bytes factors, Bytes scales, std::optional<Bytes> offsets,
                      std::shared_ptr<const Codebook> codebook) {
  const SuperblockMatrix source{format,        static_cast<Index>(codes.shape(0)),
                                inputs,        bytes(codes),
                                bytes(signs),  bytes(factors),
                                bytes(scales), bytes(offsets),
                                codebook};
  const nb::gil_scoped_release unlocked;
  new (self) PackedWeight(device, source);
}

void quantize_into(Device& device, Format from, Bytes values, Format to, Output<std::uint8_t> codes,
                   Output<Half> scales, Output<Half> offsets) {
  const HostMatrix source = view_matrix(from, values);
  const nb::gil_scoped_release unlocked;
  quantize(device.kernels, source, to, span_of(codes), span_of(scales), span_of(offsets));
}

void read_rows(const PackedWeight& weight, Output<float> rows) {
  const Index count = static_cast<Index>(rows.size()) / weight.inputs();
  require_below(count, weight.outputs() + 1, "the number of rows");
  const nb::gil_scoped_release unlocked;
  for (Index row = 0; row < count; ++row) weight.read_row(row, rows.data() + row * weight.inputs());
}

}  // namespace

void bind_weights(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::kBfloat16)
      .value("float16", Format::kFloat16)
      .value("float32", Format::kFloat32)
      .value("int8", Format::kInt8)
      .value("int6", Format::kInt6)
      .value("int5", Format::kInt5)
      .value("int4", Format::kInt4)
      .value("int5_offset", Format::kInt5Offset)
      .value("int4_offset", Format::kInt4Offset)
      .value("int8_a16", Format::kInt8A16)
      .value("int4_a16", Format::kInt4A16)
      .value("int4_offset_a16", Format::kInt4OffsetA16)
      .value("mxfp4", Format::kMxfp4)
      .value("fp8", Format::kFp8)
      .value("fp8_by_32", Format::kFp8By32)
      .value("q2_k", Format::kQ2K)
      .value("q3_k", Format::kQ3K)
      .value("iq4_xs", Format::kIq4Xs)
      .value("iq4_nl", Format::kIq4Nl)
      .value("gguf_mxfp4", Format::kGgufMxfp4)
      .value("nvfp4", Format::kNvfp4)
      .value("iq2_xxs", Format::kIq2Xxs)
      .value("iq2", Format::kIq2)
      .value("iq3_xxs", Format::kIq3Xxs)
      .value("iq3_s", Format::kIq3S);
  nb::class_<Codebook>(module, "Codebook").def("__init__", [](Codebook* self, Bytes magnitudes) {
    new (self) Codebook(span_of(magnitudes), static_cast<Index>(magnitudes.shape(1)));
  });
  nb::class_<Device>(module, "Device").def(nb::init<std::string_view, int>()).def("quantize", quantize_into);
  nb::class_<PackedWeight>(module, "PackedWeight")
      .def("__init__", init_packed_weight, required, required, required, optional, optional)
      .def("__init__", init_superblocks, required, required, required, required, optional, required, required, optional,
           optional)
      .def("read_rows", read_rows)
      .def("memory", [](const PackedWeight& weight) { return view_memory(weight.memory()); })
      .def("free_memory", &PackedWeight::free_memory)
      .def("allocate_memory", &PackedWeight::allocate_memory)
      .def_prop_ro("format", &PackedWeight::format)
      .def_prop_ro("outputs", &PackedWeight::outputs);
  nb::class_<LoraPair>(module, "LoraPair").def(nb::init<PackedWeightRef, PackedWeightRef>());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::vector<PackedWeightRef>, bool>())
      .def("swap_part", &Matrix::swap_part)
      .def("set_adapter", &Matrix::set_adapter)
      .def_prop_ro("parts", &Matrix::parts)
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("outputs", &Matrix::outputs);
  nb::class_<Vector>(module, "Vector")
      .def("__init__", [](Vector* self, Array<float, 1> values) { new (self) Vector(span_of(values)); })
      .def("assign", [](Vector& self, Index start, Array<float, 1> values) { self.assign(start, span_of(values)); })
      .def("__len__", &Vector::size);
}

}  // namespace headrace
