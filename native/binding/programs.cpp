// Runs Python's batches through passes.
#include "binding/common.h"

namespace headrace {
namespace {

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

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

// A `Batch` without its readouts, and the arrays that it borrows.
class BatchView {
 public:
  explicit BatchView(nb::handle source) : page_tables_(field<Array<std::int32_t, 3>>(source, "page_tables")) {
    batch.tokens = borrow(source, "tokens");
    batch.bounds = borrow(source, "bounds");
    batch.starts = borrow(source, "starts");
    batch.rows = borrow(source, "rows");
    batch.page_tables = span_of(page_tables_);
    batch.table_groups = page_tables_.shape(0);
    batch.table_rows = page_tables_.shape(1);
    batch.table_width = page_tables_.shape(2);
    batch.token_types = borrow(source, "token_types");
    batch.adapters = borrow(source, "adapters");
    batch.rotary_positions = borrow(source, "rotary_positions");
    batch.long_rope = borrow(source, "long_rope");
    batch.buffered = field<Index>(source, "buffered");
    if (const nb::object given = source.attr("given"); !given.is_none()) {
      batch.given_indices = borrow(given, "indexes");
      batch.given_values = span_of(given_values_ = field<Array<float, 2>>(given, "values"));
    }
    if (const nb::object answers = source.attr("answers"); !answers.is_none()) {
      batch.answer_starts = borrow(answers, "starts");
      batch.answer_window = field<Index>(answers, "window");
    }
  }

  Batch batch{};

 private:
  using Integers = nb::ndarray<const std::int32_t, nb::c_contig, nb::device::cpu>;

  // Empty for None.
  std::span<const std::int32_t> borrow(nb::handle source, const char* name) {
    const nb::object array = source.attr(name);
    if (array.is_none()) return {};
    return span_of(integers_.emplace_back(nb::cast<Integers>(array)));
  }

  Array<std::int32_t, 3> page_tables_;
  Array<float, 2> given_values_;
  std::vector<Integers> integers_;
};

nb::tuple run(Program& program, nb::handle source) {
  BatchView view(source);
  std::vector<Readout> readouts;
  for (nb::handle readout : field<nb::object>(source, "logits_requests")) {
    view.batch.readouts.push_back(field<Index>(readout, "index"));
    readouts.push_back(read_readout(readout));
  }
  std::vector<Reading> readings;
  {
    const nb::gil_scoped_release unlocked;
    readings = program.run(view.batch, readouts);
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

void embed(Embedder& embedder, nb::handle source, Indices readouts, Output<float> rows) {
  BatchView view(source);
  view.batch.readouts.assign(readouts.data(), readouts.data() + readouts.size());
  const nb::gil_scoped_release unlocked;
  embedder.run(view.batch, span_of(rows));
}

}  // namespace

void bind_programs(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<WorkspaceRef, std::vector<Operation>, BufferRef, MatrixRef, VectorRef, float>(), needed, needed,
           needed, needed, optional, needed)
      .def("run", run);
  nb::class_<Embedder>(module, "Embedder")
      .def(nb::init<WorkspaceRef, std::vector<Operation>, BufferRef>())
      .def_prop_ro("width", &Embedder::width)
      .def("run", embed);
}

}  // namespace headrace
