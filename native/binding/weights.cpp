// Devices, and the weights that are packed for them.
#include "binding/common.h"

namespace headrace {
namespace {

using Bytes = Array<std::uint8_t, 2>;

// It borrows the arrays.
HostMatrix view_matrix(Format format, const Bytes& values, const std::optional<Bytes>& scales = {},
                       const std::optional<Bytes>& offsets = {}) {
  const auto bytes = [](const std::optional<Bytes>& array) {
    return array ? std::as_bytes(span_of(*array)) : std::span<const std::byte>();
  };
  const Index value_bytes = std::max<Index>(1, kLayouts[static_cast<int>(format)].bits / 8);
  const auto outputs = static_cast<Index>(values.shape(0)), inputs = static_cast<Index>(values.shape(1)) / value_bytes;
  return {format, outputs, inputs, std::as_bytes(span_of(values)), bytes(scales), bytes(offsets)};
}

void pack(Band* self, Device& device, Format format, Bytes values, std::optional<Bytes> scales,
          std::optional<Bytes> offsets) {
  const HostMatrix source = view_matrix(format, values, scales, offsets);
  const nb::gil_scoped_release unlocked;
  new (self) Band(device, source);
}

void quantize_into(Device& device, Format from, Bytes values, Format to, Output<std::uint8_t> codes,
                   Output<Half> scales, Output<Half> offsets) {
  const HostMatrix source = view_matrix(from, values);
  const nb::gil_scoped_release unlocked;
  quantize(device.kernels, source, to, span_of(codes), span_of(scales), span_of(offsets));
}

void read_rows(const Band& band, Output<float> rows) {
  const Index count = static_cast<Index>(rows.size()) / band.inputs();
  require_below(count, band.outputs() + 1, "the number of rows");
  const nb::gil_scoped_release unlocked;
  for (Index row = 0; row < count; ++row) band.read_row(row, rows.data() + row * band.inputs());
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
      .value("int8_fine", Format::kInt8Fine)
      .value("int4_fine", Format::kInt4Fine)
      .value("int4_offset_fine", Format::kInt4OffsetFine)
      .value("mxfp4", Format::kMxfp4)
      .value("fp8", Format::kFp8)
      .value("fp8_by_32", Format::kFp8By32);
  nb::class_<Device>(module, "Device").def(nb::init<std::string_view, int>()).def("quantize", quantize_into);
  nb::class_<Band>(module, "Band")
      .def("__init__", pack, needed, needed, needed, optional, optional)
      .def("read_rows", read_rows)
      .def("memory", [](const Band& band) { return view_memory(band.memory()); })
      .def("drop", &Band::drop)
      .def("renew", &Band::renew)
      .def_prop_ro("format", &Band::format)
      .def_prop_ro("outputs", &Band::outputs);
  nb::class_<LowRank>(module, "LowRank").def(nb::init<BandRef, BandRef>());
  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<std::vector<BandRef>, bool>())
      .def("swap_band", &Matrix::swap_band)
      .def("set_adapter", &Matrix::set_adapter)
      .def_prop_ro("bands", &Matrix::bands)
      .def_prop_ro("inputs", &Matrix::inputs)
      .def_prop_ro("outputs", &Matrix::outputs);
  nb::class_<Vector>(module, "Vector")
      .def("__init__", [](Vector* self, Array<float, 1> values) { new (self) Vector(span_of(values)); })
      .def("assign", [](Vector& self, Index start, Array<float, 1> values) { self.assign(start, span_of(values)); })
      .def("__len__", &Vector::size);
}

}  // namespace headrace
