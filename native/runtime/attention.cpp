#include "runtime/attention.h"

#include <cmath>

namespace headrace {
namespace {

constexpr Index kMostQueries = 32;  // in one task

// The step's queries, each as if it stood last in its segment. Causal attention then sees the whole segment.
std::vector<Query> moved_to_segment_ends(const Step& step, Extent extent) {
  std::vector<Query> queries(step.queries(extent).begin(), step.queries(extent).end());
  for (Query& query : queries) {
    const Index row = extent == Extent::kTokens ? query.row : step.readout_row(query.row);
    query.position += step.segment_around(row).second - 1 - row;
  }
  return queries;
}

}  // namespace

Index attention_scratch(Heads heads) { return kMostQueries * (heads.query / heads.kv) * 2 * (heads.size + kSlack); }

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
  const Index per_task = task_size(space, count * heads.kv, 1, kMostQueries);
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

}  // namespace headrace
