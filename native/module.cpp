// The Python binding. src/headrace/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/program.h"

namespace nb = nanobind;

namespace headrace {
namespace {

template <class T, std::size_t Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

auto span_of(const auto& array) { return std::span(array.data(), array.size()); }

Sampling read_sampling(nb::handle sampler, nb::handle edits) {
  Sampling sampling;
  sampling.temperature = field<double>(sampler, "temperature");
  sampling.top_k = field<Index>(sampler, "top_k");
  sampling.top_p = field<double>(sampler, "top_p");
  sampling.min_p = field<double>(sampler, "min_p");
  sampling.seed = field<std::uint64_t>(sampler, "seed");
  sampling.choice = field<std::uint64_t>(sampler, "choice");
  sampling.repetition_penalty = field<double>(sampler, "repetition_penalty");
  sampling.frequency_penalty = field<double>(sampler, "frequency_penalty");
  sampling.presence_penalty = field<double>(sampler, "presence_penalty");
  sampling.logit_bias = field<std::vector<TokenValue>>(sampler, "logit_bias");
  if (edits.is_none()) return sampling;
  sampling.history = field<std::vector<Index>>(edits, "history");
  for (nb::handle token : field<nb::object>(edits, "banned")) sampling.banned.push_back(nb::cast<Index>(token));
  if (const nb::object allowed = edits.attr("allowed"); !allowed.is_none()) {
    const auto bits = nb::cast<nb::bytes>(allowed);
    sampling.allowed.emplace(bits.c_str(), bits.size());
  }
  return sampling;
}

Readout read_readout(nb::handle source) {
  Readout readout;
  if (const nb::object choose = source.attr("choose"); nb::isinstance<nb::int_>(choose)) {
    readout.target = nb::cast<Index>(choose);
  } else {
    readout.sampling = read_sampling(choose, field<nb::object>(source, "edits"));
  }
  if (const nb::object options = source.attr("logprobs"); !options.is_none()) {
    readout.logprobs = {field<Index>(options, "top"), field<std::vector<Index>>(options, "token_ids")};
  }
  return readout;
}

using Indices = Array<std::int32_t, 1>;
using PageTables = Array<std::int32_t, 2>;

// It borrows the arrays.
Batch view_batch(const Indices& tokens, const Indices& bounds, const Indices& starts, const Indices& rows,
                 const PageTables& page_tables, const Indices& adapters) {
  const auto width = static_cast<Index>(page_tables.shape(1));
  Batch batch{span_of(tokens), span_of(bounds), span_of(starts), span_of(rows), span_of(page_tables), width, {}};
  batch.adapters = span_of(adapters);
  return batch;
}

nb::tuple run(Program& program, Indices tokens, Indices bounds, Indices starts, Indices rows, PageTables page_tables,
              Indices adapters, nb::list sources) {
  Batch batch = view_batch(tokens, bounds, starts, rows, page_tables, adapters);
  std::vector<Readout> readouts;
  for (nb::handle source : sources) {
    batch.readouts.push_back(field<Index>(source, "index"));
    readouts.push_back(read_readout(source));
  }
  std::vector<Reading> readings;
  {
    const nb::gil_scoped_release unlocked;
    readings = program.run(batch, readouts);
  }
  nb::list chosen, scores;
  for (std::size_t i = 0; i < readings.size(); ++i) {
    const Reading& reading = readings[i];
    chosen.append(reading.token);
    if (!readouts[i].logprobs || reading.token == kNoToken) continue;
    scores.append(nb::make_tuple(i, reading.logprob, reading.top, reading.asked));
  }
  return nb::make_tuple(chosen, scores);
}

nb::bytes embed(Embedder& embedder, Indices tokens, Indices bounds, Indices starts, Indices rows,
                PageTables page_tables, Indices adapters, Indices token_types, Indices readouts) {
  Batch batch = view_batch(tokens, bounds, starts, rows, page_tables, adapters);
  batch.token_types = span_of(token_types);
  batch.readouts.assign(readouts.data(), readouts.data() + readouts.size());
  std::vector<float> values;
  {
    const nb::gil_scoped_release unlocked;
    values = embedder.run(batch);
  }
  return nb::bytes(values.data(), values.size() * sizeof(float));
}

using Bytes = Array<std::uint8_t, 2>;

template <class T>
using Output = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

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

nb::object view_memory(std::span<std::byte> memory) {
  return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(memory.data()), std::ssize(memory), PyBUF_WRITE));
}

void sum_ranks(SumRanks* self, BufferRef input, std::function<void(nb::handle)> total, BufferRef residual,
               BufferRef output) {
  const auto call = [total](std::span<float> values) {
    const nb::gil_scoped_acquire locked;
    total(view_memory(std::as_writable_bytes(values)));
  };
  new (self) SumRanks{input, call, residual, output};
}

void bind_weights(nb::module_& module) {
  const auto needed = nb::arg();
  const auto optional = nb::arg().none();
  nb::enum_<Format>(module, "Format")
      .value("bfloat16", Format::kBfloat16)
      .value("float16", Format::kFloat16)
      .value("float32", Format::kFloat32)
      .value("int8", Format::kInt8)
      .value("int6", Format::kInt6)
      .value("int5", Format::kInt5)
      .value("int4", Format::kInt4)
      .value("int5_offset", Format::kInt5Offset)
      .value("int4_offset", Format::kInt4Offset);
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

void read_pages(const KvPool& pool, Indices pages, Index tokens, Output<std::uint8_t> bytes) {
  const nb::gil_scoped_release unlocked;
  pool.read(span_of(pages), tokens, span_of(bytes));
}

void write_pages(const KvPool& pool, Indices pages, Array<std::uint8_t, 3> bytes) {
  const nb::gil_scoped_release unlocked;
  pool.write(span_of(pages), span_of(bytes));
}

void bind_memory(nb::module_& module) {
  nb::enum_<Extent>(module, "Extent").value("tokens", Extent::kTokens).value("readouts", Extent::kReadouts);
  nb::class_<Buffer>(module, "Buffer").def(nb::init<Index, Index, Extent>());
  nb::class_<Heads>(module, "Heads").def(nb::init<Index, Index, Index>());
  nb::class_<KvPool>(module, "KvPool")
      .def(nb::init<Index, Heads, Index, bool>())
      .def("read", read_pages)
      .def("write", write_pages)
      .def_prop_ro("head_bytes", &KvPool::head_bytes);
  nb::class_<Workspace>(module, "Workspace").def(nb::init<std::shared_ptr<Device>, KvPool, Index>());
}

void bind_operations(nb::module_& module) {
  const auto needed = nb::arg();
  const auto optional = nb::arg().none();
  nb::enum_<Activation>(module, "Activation").value("none", Activation::kNone).value("silu", Activation::kSilu);
  nb::class_<NormWeights>(module, "Norm").def(nb::init<>()).def(nb::init<VectorRef, float>());
  nb::class_<Embed>(module, "Embed").def(nb::init<MatrixRef, BufferRef>());
  nb::class_<RmsNorm>(module, "RmsNorm").def(nb::init<BufferRef, NormWeights, BufferRef>());
  nb::class_<Linear>(module, "Linear")
      .def(nb::init<BufferRef, MatrixRef, Activation, VectorRef, BufferRef, BufferRef>(), needed, needed, needed,
           optional, optional, needed);
  nb::class_<Turns>(module, "Turns").def(nb::init<VectorRef, float, BufferRef>());
  nb::class_<RopeStore>(module, "RopeStore")
      .def(nb::init<BufferRef, BufferRef, Index, NormWeights, NormWeights, BufferRef>());
  nb::class_<Attention>(module, "Attention").def(nb::init<BufferRef, Index, float, bool, BufferRef>());
  nb::class_<ReadoutRows>(module, "ReadoutRows").def(nb::init<BufferRef, BufferRef>());
  nb::class_<SumRanks>(module, "SumRanks").def("__init__", sum_ranks, needed, needed, optional, needed);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Workspace, std::vector<Operation>, BufferRef, MatrixRef, VectorRef>(), needed, needed, needed,
           needed, optional)
      .def("run", run);
}

void bind_embedding(nb::module_& module) {
  nb::enum_<Curve>(module, "Curve").value("gelu", Curve::kGelu).value("tanh", Curve::kTanh);
  nb::enum_<TokenProperty>(module, "TokenProperty")
      .value("position", TokenProperty::kPosition)
      .value("type", TokenProperty::kType);
  nb::class_<AddEmbedding>(module, "AddEmbedding").def(nb::init<BufferRef, MatrixRef, TokenProperty, BufferRef>());
  nb::class_<LayerNorm>(module, "LayerNorm").def(nb::init<BufferRef, NormWeights, VectorRef, BufferRef>());
  nb::class_<Activate>(module, "Activate").def(nb::init<BufferRef, Curve, BufferRef>());
  nb::class_<MeanRows>(module, "MeanRows").def(nb::init<BufferRef, BufferRef>());
  nb::class_<Embedder>(module, "Embedder")
      .def(nb::init<Workspace, std::vector<Operation>, BufferRef>())
      .def("run", embed);
}

}  // namespace
}  // namespace headrace

NB_MODULE(_native, module) {
  // A daemon thread may well hold a program when the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("instruction_sets", [] {
    nb::list names;
    for (const headrace::Kernels* kernels : headrace::supported_kernels()) names.append(kernels->name);
    return names;
  });
  headrace::bind_weights(module);
  headrace::bind_memory(module);
  headrace::bind_operations(module);
  headrace::bind_embedding(module);
}
