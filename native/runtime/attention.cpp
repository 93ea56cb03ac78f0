#include "runtime/attention.h"

#include <cmath>
#include <limits>

namespace headrace {
namespace {

constexpr Index kMostQueries = 32, kMostLatentRows = 128, kMostBlocks = 8;  // in one task
constexpr Index kMostSummaryFloats = 4 << 20;

// The step's queries, each as if it stood at the last position that it sees. Causal attention then does the rest.
std::vector<Query> moved_ahead(const Step& step, Extent extent, Index reach) {
  std::vector<Query> queries(step.queries(extent).begin(), step.queries(extent).end());
  for (Query& query : queries) {
    const Index row = extent == Extent::kTokens ? query.row : step.readout_row(query.row);
    query.position += std::min(reach - query.position % reach, step.segment_around(row).second - row) - 1;
  }
  return queries;
}

Index summary_size(Heads heads) { return kSummaryHeader + round_up(heads.size, kSlack); }

Index value_size(Heads heads) { return heads.latent ? heads.latent : heads.size; }

Index most_queries(Heads heads) {
  return heads.latent ? std::clamp<Index>(kMostLatentRows / heads.query, 1, kMostQueries) : kMostQueries;
}

Index summaries_scratch(Heads heads) {
  const Index rows = std::max(most_queries(heads) * (heads.query / heads.kv), kMostQueries);
  return (2 * rows + kAttendingRows) * summary_size(heads);
}

// The first block that any of the queries sees, and the one after the last.
std::pair<Index, Index> blocks_seen(std::span<const Query> queries, Index window) {
  const auto [first, last] = std::ranges::minmax(queries, {}, &Query::position);
  return {std::max<Index>(0, first.position + 1 - window) / kKeyBlock, last.position / kKeyBlock + 1};
}

void require_layer(const Workspace& space, KvLayer layer) {
  require_below(layer.group, std::ssize(space.pools), "layer group");
  require_below(layer.index, space.pools[layer.group].layers(), "layer");
}

// Whether to cut the work along the keys. Cutting a few queries apart would leave threads idle, or have each of them
// read the same prefix.
bool divides_keys(const Workspace& space, Index queries, Index blocks) {
  const Heads heads = space.heads();
  const Index threads = space.device->pool.threads();
  return threads > 1 && blocks > 1 && queries <= most_queries(heads) && heads.kv < 4 * threads &&
         queries * heads.query * blocks * summary_size(heads) <= kMostSummaryFloats;
}

// Cuts each KV head's `count` items into runs of one length, and calls `body(head, first, length, thread)` for each.
template <class Body>
void for_each_run(const Workspace& space, Index count, Index longest, const Body& body) {
  const Index heads = space.heads().kv;
  const Index length = task_size(space, count * heads, 1, longest), runs = ceil_div(count, length);
  space.device->pool.run(heads * runs,
                         [&](Index task, int thread) { body(task / runs, task % runs * length, length, thread); });
}

}  // namespace

Index attention_scratch(Heads heads) {
  return summaries_scratch(heads) + (heads.latent ? kKeyBlock * (heads.latent + kTurnedPadding) / 2 : 0);
}

void attend_alone(const Workspace& space, KvPages kv, const Query& query, Index heads, float scale, Rows input,
                  Rows output, int thread) {
  const Heads shape = space.heads();
  AttentionTask task{};
  task.queries = &query, task.count = 1;
  task.group = heads, task.size = shape.size, task.latent = shape.latent;
  task.window = std::numeric_limits<Index>::max(), task.scale = scale;
  task.kv = kv, task.input = input, task.output = output;
  task.summary_size = summary_size(shape);
  task.scratch = space.scratch.row(thread);
  task.turned = reinterpret_cast<std::int16_t*>(task.scratch + summaries_scratch(shape));
  task.end_block = query.position / kKeyBlock + 1;
  space.device->kernels.attention(task);
}

void Turns::check(const Workspace& space) const {
  const Index pairs = output->width() / 2;
  const bool has_long = frequencies->size() == 2 * pairs;
  require_shape(space, *output, Extent::kTokens, 2 * (has_long ? pairs : frequencies->size()));
  require(axes.empty() || std::ssize(axes) == pairs, "a rotary needs an axis for each frequency, or none");
  for (const Index axis : axes) require_below(axis, kRotaryAxes, "rotary axis");
}

void Turns::run(const Workspace& space, const Step& step) const {
  const Index pairs = output->width() / 2, long_offset = frequencies->size() - pairs;
  for_each_row(space, step.rows(Extent::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* turns = output->row(row);
    const float* chosen = frequencies->data() + (step.takes_long_rope(row) ? long_offset : 0);
    for (Index i = 0; i < pairs; ++i) {
      const Index position = axes.empty() ? step.token(row).position : step.rotary_position(axes[i], row);
      const float angle = static_cast<float>(position) * chosen[i];
      turns[i] = std::cos(angle) * scale;
      turns[pairs + i] = std::sin(angle) * scale;
    }
  });
}

void RopeStore::check(const Workspace& space) const {
  const Heads heads = space.heads();
  require_layer(space, layer);
  require(!key == !heads.latent, "latent heads have a store of their own, and no others take it");
  require_shape(space, *input, Extent::kTokens, (heads.query + (key ? 0 : 2 * heads.kv)) * heads.size);
  if (key) require_shape(space, *key, Extent::kTokens, heads.size);
  require_shape(space, *turns, Extent::kTokens, std::min(turns->width(), heads.size - heads.latent) / 2 * 2);
  require_shape(space, *output, Extent::kTokens, heads.query * heads.size);
  require(!key || (key_norm.weight && !query_norm.weight), "latent heads norm their key, and no query");
  require_size(query_norm.weight, heads.size);
  require_size(key_norm.weight, value_size(heads));
}

void RopeStore::run(const Workspace& space, const Step& step) const {
  const Heads heads = space.heads();
  const Index rows = step.rows(Extent::kTokens);
  const auto store = key ? space.device->kernels.latent_store : space.device->kernels.rope_store;
  for_each_row(space, rows, task_size(space, rows, 2, kPageTokens), [&](Index row, int thread) {
    const Query& token = step.token(row, layer.group);
    store({
        .input = input->row(row),
        .keys = key ? key->row(row) : input->row(row) + heads.query * heads.size,
        .turns = turns->row(row),
        .pairs = turns->width() / 2,
        .heads = heads,
        .query_norm = query_norm.view(),
        .key_norm = key_norm.view(),
        .queries = output->row(row),
        .kv = space.pools[layer.group].of(layer.index, 0),
        .page = token.pages[token.position / kPageTokens],
        .head_stride = KvPool::kSlabPages,
        .slot = token.position % kPageTokens,
        .scratch = space.scratch.row(thread),
    });
  });
}

void Attention::check(const Workspace& space) const {
  const Heads heads = space.heads();
  require_layer(space, layer);
  require(scale > 0 && cap >= 0, "attention's scale and cap must be positive");
  require(reach <= 1 || (layer.group == 0 && !space.pools[0].window()), "two-way attention takes no window");
  require_size(sinks, heads.query);
  require_shape(space, *queries, output->extent(), heads.query * heads.size);
  require_shape(space, *output, queries->extent(), heads.query * value_size(heads));
}

void Attention::run(const Workspace& space, const Step& step) const {
  const Heads heads = space.heads();
  const KvPool& kv = space.pools[layer.group];
  const std::vector<Query> moved = reach > 1 ? moved_ahead(step, queries->extent(), reach) : std::vector<Query>();
  const std::span<const Query> all = reach > 1 ? moved : step.queries(queries->extent(), layer.group);
  const Index count = std::ssize(all), group = heads.query / heads.kv;
  if (count == 0) return;
  const Index window = kv.window() ? kv.window() : std::numeric_limits<Index>::max();
  const std::pair<Index, Index> seen = blocks_seen(all, window);
  const Index blocks = seen.second - seen.first, stride = blocks * summary_size(heads);
  const bool divided = divides_keys(space, count, blocks);
  float* summaries = divided ? space.summaries.reserve<float>(count * heads.query * stride) : nullptr;

  const auto task_for = [&](Index head, Index first, Index most, int thread) {
    const std::span<const Query> own = all.subspan(first, std::min(most, count - first));
    const auto [first_block, end_block] = blocks_seen(own, window);
    return AttentionTask{
        .queries = own.data(),
        .count = std::ssize(own),
        .group = group,
        .size = heads.size,
        .latent = heads.latent,
        .window = window,
        .has_gaps = step.has_gaps(),
        .scale = scale,
        .cap = cap,
        .sinks = sinks ? sinks->data() + head * group : nullptr,
        .kv = kv.of(layer.index, head),
        .input = queries->from(0, head * group * heads.size),
        .output = output->from(0, head * group * value_size(heads)),
        .summary_size = summary_size(heads),
        .scratch = space.scratch.row(thread),
        .turned = reinterpret_cast<std::int16_t*>(space.scratch.row(thread) + summaries_scratch(heads)),
        .first_block = first_block,
        .end_block = end_block,
        .base_block = seen.first,
        .summaries = {divided ? summaries + (head * count + first) * group * stride : nullptr, stride},
    };
  };
  const Kernels& kernels = space.device->kernels;
  if (divided) {
    for_each_run(space, blocks, kMostBlocks, [&](Index head, Index first, Index most, int thread) {
      AttentionTask task = task_for(head, 0, count, thread);
      task.first_block += first;
      task.end_block = task.first_block + most;
      kernels.attention(task);
    });
  }
  for_each_run(space, count, most_queries(heads), [&](Index head, Index first, Index most, int thread) {
    (divided ? kernels.merge_attention : kernels.attention)(task_for(head, first, most, thread));
  });
}

}  // namespace headrace
