#include "runtime/operations.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace headrace {
namespace {

constexpr Index kTasksPerThread = 4;  // at least, where the work allows: spare tasks even out the threads
constexpr Index kCheapRowsPerTask = 16;
constexpr Index kMatmulTilesPerTask = 16;
constexpr Index kMatmulBytesPerTask = 96 << 10;  // this task's weights and the next one's stay in the level 2 cache

void require_shape(const Workspace& space, const Buffer& buffer, Extent extent, Index width) {
  require(buffer.width() == width, "an activation's width does not match the operation");
  require(buffer.extent() == extent, "an operation mixes token rows with readout rows");
  require(buffer.capacity() >= space.token_limit, "a buffer has too few rows");
}

void require_size(const VectorRef& vector, Index size) {
  require(!vector || vector->size() == size, "a vector's size does not match the operation");
}

void require_packed(const Workspace& space, const Matrix& matrix, bool gated) {
  require(matrix.packed_for(space.device->kernels), "the matrix was packed for another instruction set");
  require(matrix.gated() == gated, "a gated matrix needs an activation, and no other takes one");
}

// Calls `body(row, thread)` for each row. A task's worth of rows stays on the calling thread, and needs no barrier.
template <class Body>
void for_each_row(const Workspace& space, Index rows, Index rows_per_task, const Body& body) {
  space.device->pool.run(ceil_div(rows, rows_per_task), [&](Index task, int thread) {
    const Index end = std::min(rows, (task + 1) * rows_per_task);
    for (Index row = task * rows_per_task; row < end; ++row) body(row, thread);
  });
}

// The largest power of two, from `least` to `most`, that cuts `work` into enough tasks.
Index task_size(const Workspace& space, Index work, Index least, Index most) {
  const Index even_share = work / (kTasksPerThread * space.device->pool.threads());
  return static_cast<Index>(std::bit_floor<std::size_t>(std::max(least, std::min(even_share, most))));
}

Index attention_scratch(Heads heads) {
  return Workspace::kMostQueries * (heads.query / heads.kv) * 2 * (heads.size + kSlack);
}

// The step's queries, each as if it stood last in its segment. Causal attention then sees the whole segment.
std::vector<Query> moved_to_segment_ends(const Step& step, Extent extent) {
  std::vector<Query> queries(step.queries(extent).begin(), step.queries(extent).end());
  for (Query& query : queries) {
    const Index row = extent == Extent::kTokens ? query.row : step.readout_row(query.row);
    query.position += step.segment_around(row).second - 1 - row;
  }
  return queries;
}

Index table_row(const Step& step, TokenProperty by, Index row) {
  return by == TokenProperty::kPosition ? step.token(row).position : step.token_types()[row];
}

}  // namespace

Workspace::Workspace(std::shared_ptr<Device> device, KvPool kv, Index token_limit)
    : device(device),
      kv(kv),
      token_limit(token_limit),
      scratch(device->pool.threads(), attention_scratch(kv.heads()), Extent::kTokens) {}

void Embed::check(const Workspace& space) const {
  require_packed(space, *table, false);
  require_shape(space, *output, Extent::kTokens, table->inputs());
}

void Embed::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kTokens), 2, [&](Index row, int) {
    space.device->kernels.unpack_row(table->panels(), step.token_id(row), output->row(row));
  });
}

void AddEmbedding::check(const Workspace& space) const {
  require_packed(space, *table, false);
  require_shape(space, *input, Extent::kTokens, table->inputs());
  require_shape(space, *output, Extent::kTokens, table->inputs());
  require(input != output, "adding an embedding cannot overwrite its input");
}

void AddEmbedding::check(const Step& step) const {
  const Index rows = step.rows(Extent::kTokens);
  const bool by_type = by == TokenProperty::kType;
  require(!by_type || std::ssize(step.token_types()) == rows, "a batch needs a type for each token");
  for (Index row = 0; row < rows; ++row) {
    require_below(table_row(step, by, row), table->outputs(), by_type ? "token type" : "position");
  }
}

void AddEmbedding::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* sum = output->row(row);
    space.device->kernels.unpack_row(table->panels(), table_row(step, by, row), sum);
    std::transform(sum, sum + output->width(), input->row(row), sum, std::plus());
  });
}

void RmsNorm::check(const Workspace& space) const {
  require(norm.weight != nullptr, "a norm needs its weight");
  require_shape(space, *input, output->extent(), norm.weight->size());
  require_shape(space, *output, input->extent(), norm.weight->size());
}

void RmsNorm::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.rms_norm(input->row(row), input->width(), norm.view(), output->row(row));
  });
}

void LayerNorm::check(const Workspace& space) const {
  RmsNorm{input, norm, output}.check(space);
  require_size(bias, input->width());
}

void LayerNorm::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.layer_norm(input->row(row), input->width(), norm.view(), bias->data(), output->row(row));
  });
}

void Activate::check(const Workspace& space) const {
  require_shape(space, *input, output->extent(), output->width());
  require_shape(space, *output, input->extent(), input->width());
}

void Activate::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(input->extent()), kCheapRowsPerTask, [&](Index row, int) {
    space.device->kernels.activate(input->row(row), input->width(), curve, output->row(row));
  });
}

void Linear::check(const Workspace& space) const {
  check_inputs(space);
  require_shape(space, *output, input->extent(), weight->outputs());
}

void Linear::check_inputs(const Workspace& space) const {
  require_packed(space, *weight, activation != Activation::kNone);
  require_shape(space, *input, output->extent(), weight->inputs());
  require_size(bias, weight->outputs() * (weight->gated() ? 2 : 1));
  require(input != output, "a linear operation cannot overwrite its input");
  require(!(residual && weight->gated()), "a gated linear operation takes no residual");
  if (residual) require_shape(space, *residual, input->extent(), weight->outputs());
}

void Linear::run(const Workspace& space, const Step& step) const { run_rows(space, 0, step.rows(input->extent())); }

void Linear::run_rows(const Workspace& space, Index first, Index rows) const {
  if (rows == 0) return;
  const Kernels& kernels = space.device->kernels;
  const Index tiles = ceil_div(rows, kernels.tile_rows);
  const Index blocks = ceil_div(tiles, kMatmulTilesPerTask);
  const auto block_start = [&](Index block) { return std::min(rows, tiles * block / blocks * kernels.tile_rows); };
  const Index panels = weight->panel_count();
  const Index group = blocks > 1  ? task_size(space, panels * blocks, 1, kMatmulBytesPerTask / weight->panel_bytes())
                      : tiles > 1 ? 1
                                  : task_size(space, panels, 2, rows == 1 ? 4 : 2);

  space.device->pool.run(ceil_div(panels, group) * blocks, [&](Index task, int) {
    const Index row = block_start(task % blocks), panel = task / blocks * group;
    kernels.matmul({
        .input = input->from(first + row),
        .rows = block_start(task % blocks + 1) - row,
        .weights = weight->panels(),
        .first_panel = panel,
        .panel_count = std::min(group, panels - panel),
        .activation = activation,
        .outputs = weight->outputs(),
        .bias = bias ? bias->data() : nullptr,
        .residual = residual ? residual->from(first + row) : Rows{},
        .output = output->from(row),
    });
  });
}

void Turns::check(const Workspace& space) const {
  require_shape(space, *output, Extent::kTokens, 2 * frequencies->size());
}

void Turns::run(const Workspace& space, const Step& step) const {
  const Index pairs = frequencies->size();
  for_each_row(space, step.rows(Extent::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* turns = output->row(row);
    for (Index i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(step.token(row).position) * frequencies->data()[i];
      turns[i] = std::cos(angle) * scale;
      turns[pairs + i] = std::sin(angle) * scale;
    }
  });
}

void RopeStore::check(const Workspace& space) const {
  const Heads heads = space.kv.heads();
  require_below(layer, space.kv.layers(), "layer");
  require_shape(space, *qkv, Extent::kTokens, (heads.query + 2 * heads.kv) * heads.size);
  require_shape(space, *turns, Extent::kTokens, heads.size);
  require_shape(space, *output, Extent::kTokens, heads.query * heads.size);
  require_size(query_norm.weight, heads.size);
  require_size(key_norm.weight, heads.size);
}

void RopeStore::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kTokens), kCheapRowsPerTask, [&](Index row, int thread) {
    const Query& token = step.token(row);
    space.device->kernels.rope_store({
        .qkv = qkv->row(row),
        .turns = turns->row(row),
        .heads = space.kv.heads(),
        .query_norm = query_norm.view(),
        .key_norm = key_norm.view(),
        .queries = output->row(row),
        .page = space.kv.base(layer, 0) + token.pages[token.position / kPageTokens],
        .head_stride = space.kv.head_stride(),
        .slot = token.position % kPageTokens,
        .scratch = space.scratch.row(thread),
    });
  });
}

void Attention::check(const Workspace& space) const {
  const Heads heads = space.kv.heads();
  require_below(layer, space.kv.layers(), "layer");
  require_shape(space, *queries, output->extent(), heads.query * heads.size);
  require_shape(space, *output, queries->extent(), heads.query * heads.size);
}

void Attention::run(const Workspace& space, const Step& step) const {
  const Heads heads = space.kv.heads();
  const std::vector<Query> moved = two_way ? moved_to_segment_ends(step, queries->extent()) : std::vector<Query>();
  const std::span<const Query> all = two_way ? moved : step.queries(queries->extent());
  const Index count = std::ssize(all), group = heads.query / heads.kv;
  const Index per_task = task_size(space, count * heads.kv, 1, Workspace::kMostQueries);
  const Index tasks_per_head = ceil_div(count, per_task);

  space.device->pool.run(heads.kv * tasks_per_head, [&](Index task, int thread) {
    const Index head = task / tasks_per_head, first = task % tasks_per_head * per_task;
    space.device->kernels.attention({
        .queries = &all[first],
        .count = std::min(per_task, count - first),
        .group = group,
        .size = heads.size,
        .scale = scale,
        .kv = space.kv.base(layer, head),
        .input = queries->from(0, head * group * heads.size),
        .output = output->from(0, head * group * heads.size),
        .scratch = space.scratch.row(thread),
    });
  });
}

void ReadoutRows::check(const Workspace& space) const {
  require_shape(space, *input, Extent::kTokens, output->width());
  require_shape(space, *output, Extent::kReadouts, input->width());
}

void ReadoutRows::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kReadouts), kCheapRowsPerTask, [&](Index row, int) {
    std::copy_n(input->row(step.readout_row(row)), input->width(), output->row(row));
  });
}

void MeanRows::check(const Workspace& space) const { ReadoutRows{input, output}.check(space); }

void MeanRows::run(const Workspace& space, const Step& step) const {
  for_each_row(space, step.rows(Extent::kReadouts), 1, [&](Index readout, int) {
    const auto [first, end] = step.segment_around(step.readout_row(readout));
    const std::span mean(output->row(readout), output->width());
    std::ranges::fill(mean, 0.0f);
    for (Index row = first; row < end; ++row) {
      std::transform(mean.begin(), mean.end(), input->row(row), mean.begin(), std::plus());
    }
    for (float& sum : mean) sum /= static_cast<float>(end - first);
  });
}

}  // namespace headrace
