#include "runtime/attention.h"

#include <cmath>

namespace headrace {
namespace {

constexpr Index kMostQueries = 32, kMostBlocks = 8;  // in one task
constexpr Index kMostSummaryFloats = 4 << 20;

// The step's queries, each as if it stood last in its segment. Causal attention then sees the whole segment.
std::vector<Query> moved_to_segment_ends(const Step& step, Extent extent) {
  std::vector<Query> queries(step.queries(extent).begin(), step.queries(extent).end());
  for (Query& query : queries) {
    const Index row = extent == Extent::kTokens ? query.row : step.readout_row(query.row);
    query.position += step.segment_around(row).second - 1 - row;
  }
  return queries;
}

Index summary_size(Heads heads) { return kSummaryHeader + round_up(heads.size, kSlack); }

// Whether to cut the work along the keys. Cutting a few queries apart would leave threads idle, or have each of them
// read the same prefix.
bool divides_keys(const Workspace& space, Index queries, Index blocks) {
  const Heads heads = space.kv.heads();
  const Index threads = space.device->pool.threads();
  return threads > 1 && blocks > 1 && queries <= kMostQueries && heads.kv < 4 * threads &&
         queries * heads.query * blocks * summary_size(heads) <= kMostSummaryFloats;
}

// Cuts each KV head's `count` items into runs of one length, and calls `body(head, first, length, thread)` for each.
template <class Body>
void for_each_run(const Workspace& space, Index count, Index longest, const Body& body) {
  const Index heads = space.kv.heads().kv;
  const Index length = task_size(space, count * heads, 1, longest), runs = ceil_div(count, length);
  space.device->pool.run(heads * runs,
                         [&](Index task, int thread) { body(task / runs, task % runs * length, length, thread); });
}

}  // namespace

Index attention_scratch(Heads heads) {
  return (2 * kMostQueries * (heads.query / heads.kv) + kAttendingRows) * summary_size(heads);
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
  const Index rows = step.rows(Extent::kTokens);
  for_each_row(space, rows, task_size(space, rows, 2, kPageTokens), [&](Index row, int thread) {
    const Query& token = step.token(row);
    space.device->kernels.rope_store({
        .qkv = qkv->row(row),
        .turns = turns->row(row),
        .heads = space.kv.heads(),
        .query_norm = query_norm.view(),
        .key_norm = key_norm.view(),
        .queries = output->row(row),
        .kv = space.kv.of(layer, 0),
        .page = token.pages[token.position / kPageTokens],
        .head_stride = KvPool::kSlabPages,
        .slot = token.position % kPageTokens,
        .scratch = space.scratch.row(thread),
    });
  });
}

void Attention::check(const Workspace& space) const {
  const Heads heads = space.kv.heads();
  require_below(layer, space.kv.layers(), "layer");
  require(scale > 0, "attention's scale must be positive");
  require_shape(space, *queries, output->extent(), heads.query * heads.size);
  require_shape(space, *output, queries->extent(), heads.query * heads.size);
}

void Attention::run(const Workspace& space, const Step& step) const {
  const Heads heads = space.kv.heads();
  const std::vector<Query> moved = two_way ? moved_to_segment_ends(step, queries->extent()) : std::vector<Query>();
  const std::span<const Query> all = two_way ? moved : step.queries(queries->extent());
  const Index count = std::ssize(all), group = heads.query / heads.kv;
  if (count == 0) return;
  const Index blocks = std::ranges::max(all, {}, &Query::position).position / kKeyBlock + 1;
  const bool divided = divides_keys(space, count, blocks);
  const Index stride = blocks * summary_size(heads);
  float* summaries = divided ? space.summaries.reserve<float>(count * heads.query * stride) : nullptr;

  const auto task_for = [&](Index head, Index first, Index most, int thread) {
    return AttentionTask{
        .queries = &all[first],
        .count = std::min(most, count - first),
        .group = group,
        .size = heads.size,
        .scale = scale,
        .kv = space.kv.of(layer, head),
        .input = queries->from(0, head * group * heads.size),
        .output = output->from(0, head * group * heads.size),
        .summary_size = summary_size(heads),
        .scratch = space.scratch.row(thread),
        .first_block = 0,
        .end_block = blocks,
        .summaries = {divided ? summaries + (head * count + first) * group * stride : nullptr, stride},
    };
  };
  const Kernels& kernels = space.device->kernels;
  if (divided) {
    for_each_run(space, blocks, kMostBlocks, [&](Index head, Index first, Index most, int thread) {
      AttentionTask task = task_for(head, 0, count, thread);
      task.first_block = first;
      task.end_block = first + most;
      kernels.attention(task);
    });
  }
  for_each_run(space, count, kMostQueries, [&](Index head, Index first, Index most, int thread) {
    (divided ? kernels.merge_attention : kernels.attention)(task_for(head, first, most, thread));
  });
}

}  // namespace headrace
