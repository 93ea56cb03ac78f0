// Binds compiled models, and converts Python's `Batch` for them. Fields are read by name, so mypy cannot check them.
#include "binding/common.h"

namespace headrace {
namespace {

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

SamplingParams read_sampling_params(nb::handle sampler, nb::handle edits) {
  SamplingParams sampling;
  sampling.temperature = field<double>(sampler, "temperature");
  sampling.top_k = field<Index>(sampler, "top_k");
  sampling.top_p = field<double>(sampler, "top_p");
  sampling.min_p = field<double>(sampler, "min_p");
  sampling.seed = field<std::uint64_t>(sampler, "seed");
  sampling.sample_index = field<std::uint64_t>(sampler, "sample_index");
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

LogitsRequest read_logits_request(nb::handle source) {
  LogitsRequest request;
  if (const nb::object value = source.attr("sampler_or_token"); nb::isinstance<nb::int_>(value)) {
    request.target = nb::cast<Index>(value);
  } else {
    request.sampling = read_sampling_params(value, field<nb::object>(source, "edits"));
  }
  if (const nb::object options = source.attr("logprobs"); !options.is_none()) {
    request.logprobs = {field<Index>(options, "top"), field<std::vector<Index>>(options, "token_ids")};
  }
  return request;
}

// A Python `Batch` without its logits requests. Keeps the arrays that `batch` points into alive.
class BatchView {
 public:
  explicit BatchView(nb::handle source) : page_tables_(field<Array<std::int32_t, 3>>(source, "page_tables")) {
    batch.tokens = borrow(source, "tokens");
    batch.query_start_loc = borrow(source, "query_start_loc");
    batch.start_positions = borrow(source, "start_positions");
    batch.batch_slots = borrow(source, "batch_slots");
    batch.page_tables = span_of(page_tables_);
    batch.table_groups = page_tables_.shape(0);
    batch.table_slots = page_tables_.shape(1);
    batch.table_width = page_tables_.shape(2);
    batch.token_types = borrow(source, "token_types");
    batch.lora_slots = borrow(source, "adapters");
    batch.rotary_positions = borrow(source, "rotary_positions");
    batch.long_rope = borrow(source, "long_rope");
    batch.image_lookahead = borrow(source, "image_lookahead");
    if (const nb::object embeddings = source.attr("input_embeddings"); !embeddings.is_none()) {
      batch.embedding_indices = borrow(embeddings, "indexes");
      batch.embedding_values = span_of(embedding_values_ = field<Array<float, 2>>(embeddings, "values"));
    }
    batch.group_inputs.resize(batch.table_groups);
    for (const auto [key, input] : field<nb::dict>(source, "group_inputs")) {
      const Index group = nb::cast<Index>(key);
      require_below(group, batch.table_groups, "cache group");
      batch.group_inputs[group] = read_group_input(input);
    }
  }

  Batch batch{};

 private:
  using Integers = nb::ndarray<const std::int32_t, nb::c_contig, nb::device::cpu>;

  // Returns a view of the array in the field `name`, or an empty span if the field is None.
  std::span<const std::int32_t> borrow(nb::handle source, const char* name) {
    const nb::object array = source.attr(name);
    if (array.is_none()) return {};
    return span_of(integers_.emplace_back(nb::cast<Integers>(array)));
  }

  // Reads an `AnswerWindows`, a `RecurrentInputs` or a `BufferedDecodes`, which are told apart by their fields. Any new
  // kind of group input needs its own branch here, or it would be read as a `BufferedDecodes`.
  GroupInput read_group_input(nb::handle source) {
    GroupInput input;
    if (nb::hasattr(source, "starts")) {
      input.answer_starts = borrow(source, "starts");
      input.answer_window = field<Index>(source, "window");
    } else if (nb::hasattr(source, "source_slots")) {
      input.recurrent = {borrow(source, "source_slots"), borrow(source, "target_slots"), borrow(source, "num_replayed"),
                         borrow(source, "num_drafts"), borrow(source, "checkpoints")};
    } else {
      input.buffered = field<Index>(source, "num_reqs");
    }
    return input;
  }

  Array<std::int32_t, 3> page_tables_;
  Array<float, 2> embedding_values_;
  std::vector<Integers> integers_;
};

// Runs one step without the GIL, and returns two lists. The first holds the token of each logits request. The second
// holds a tuple (index of the logits request, logprob, top logprobs, logprobs of the requested token ids) for each
// logits request that asked for logprobs and got a token.
nb::tuple run(CompiledModel& model, nb::handle source) {
  BatchView view(source);
  std::vector<LogitsRequest> requests;
  for (nb::handle request : field<nb::object>(source, "logits_requests")) {
    view.batch.logits_indices.push_back(field<Index>(request, "index"));
    requests.push_back(read_logits_request(request));
  }
  std::vector<SampledToken> results;
  {
    const nb::gil_scoped_release unlocked;
    results = model.run(view.batch, requests);
  }
  nb::list tokens, logprobs;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const SampledToken& result = results[i];
    tokens.append(result.token);
    if (!requests[i].logprobs || result.token == kNoToken) continue;
    logprobs.append(nb::make_tuple(i, result.logprob, result.top, result.requested));
  }
  return nb::make_tuple(tokens, logprobs);
}

void embed(CompiledEmbedder& embedder, nb::handle source, Indices logits_indices, Output<float> rows) {
  BatchView view(source);
  view.batch.logits_indices.assign(logits_indices.data(), logits_indices.data() + logits_indices.size());
  const nb::gil_scoped_release unlocked;
  embedder.run(view.batch, span_of(rows));
}

}  // namespace

void bind_compiled_models(nb::module_& module) {
  nb::class_<CompiledModel>(module, "CompiledModel")
      .def(nb::init<WorkspaceRef, std::vector<Operation>, BufferRef, MatrixRef, VectorRef, float>(), required, required,
           required, required, optional, required)
      .def("run", run);
  nb::class_<CompiledEmbedder>(module, "CompiledEmbedder")
      .def(nb::init<WorkspaceRef, std::vector<Operation>, BufferRef>())
      .def_prop_ro("width", &CompiledEmbedder::width)
      .def("run", embed);
}

}  // namespace headrace
