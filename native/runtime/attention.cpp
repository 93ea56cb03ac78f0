#include "runtime/attention.h"

#include <cmath>
#include <limits>

namespace headrace {
namespace {

// The most work that one thread pool task is given: tokens (queries); for latent heads, tokens times query heads; and
// with split-KV, blocks of kKeyBlock keys.
constexpr Index kMaxQueries = 32, kMaxLatentRows = 128, kMaxBlocks = 8;
// Split-KV stores a partial result for each block of keys, and is not used if those would need more floats than this.
constexpr Index kMaxStateFloats = 4 << 20;

// Returns the step's queries with their `lookahead` set, or nothing if the operation is causal in this step.
std::vector<Query> queries_with_lookahead(const Attention& attention, const Step& step) {
  const Index block = attention.lookahead_block;
  const bool has_images = attention.bidirectional_images && !step.image_lookahead().empty();
  if (block <= 1 && !has_images) return {};
  const RowKind row_kind = attention.queries->row_kind();
  const std::span<const Query> causal = step.queries(row_kind, attention.layer.group);
  std::vector<Query> queries(causal.begin(), causal.end());
  for (Query& query : queries) {
    const Index row = row_kind == RowKind::kTokens ? query.row : step.token_of_logits_row(query.row);
    query.lookahead = has_images ? step.image_lookahead()[row]
                                 : std::min(block - query.position % block, step.sequence_rows(row).second - row) - 1;
    if (attention.distance.max_distance) query.lookahead = std::min(query.lookahead, attention.distance.max_distance);
  }
  return queries;
}

// Looks up each head's bias for every offset that the queries can meet. The result points into `storage`, at the first
// head's offset 0.
Rows expand_bias(const DistanceRule& rule, Index heads, std::span<const Query> queries, std::vector<float>& storage) {
  Index longest = 0;
  for (const Query& query : queries) longest = std::max(longest, query.position + query.lookahead);
  const Index stride = 2 * longest + 1 + kMaxLanes, middle = std::ssize(rule.buckets) / 2;
  storage.resize(heads * stride);
  for (Index i = 0; i < stride; ++i) {
    const float* of_bucket =
        rule.bias->data() + rule.buckets[middle + std::clamp(i - longest, -middle, middle)] * heads;
    for (Index head = 0; head < heads; ++head) storage[head * stride + i] = of_bucket[head];
  }
  return {storage.data() + longest, stride};
}

Index state_size(HeadShape heads) { return kStateHeader + round_up(heads.size, kPadding); }

Index value_size(HeadShape heads) { return heads.latent ? heads.latent : heads.size; }

Index max_queries(HeadShape heads) {
  return heads.latent ? std::clamp<Index>(kMaxLatentRows / heads.query, 1, kMaxQueries) : kMaxQueries;
}

Index states_scratch(HeadShape heads) {
  const Index rows = std::max(max_queries(heads) * (heads.query / heads.kv), kMaxQueries);
  return (2 * rows + kAttentionTileRows) * state_size(heads);
}

// Returns the range [first, end) of the key blocks that any of the queries attends to.
std::pair<Index, Index> visible_blocks(std::span<const Query> queries, Index window) {
  Index first = queries.front().position, last = first;
  for (const Query& query : queries) {
    first = std::min(first, query.position);
    last = std::max(last, query.position + query.lookahead);
  }
  return {std::max<Index>(0, first + 1 - window) / kKeyBlock, last / kKeyBlock + 1};
}

// Checks that the layer exists, and returns its heads.
HeadShape require_layer(const Workspace& workspace, KvLayer layer) {
  require_below(layer.group, std::ssize(workspace.pools), "cache group");
  require_below(layer.index, workspace.pools[layer.group].layers(), "layer");
  return workspace.pools[layer.group].heads();
}

// Returns whether the threads should divide the keys between them (split-KV) instead of the queries. When there are
// only a few queries, dividing them would leave threads idle, or make every thread read the same shared prefix.
bool should_split_keys(const Workspace& workspace, HeadShape heads, Index queries, Index blocks) {
  const Index threads = workspace.device->pool.threads();
  return threads > 1 && blocks > 1 && queries <= max_queries(heads) && heads.kv < 4 * threads &&
         queries * heads.query * blocks * state_size(heads) <= kMaxStateFloats;
}

// Divides each KV head's `count` items into equal chunks, and calls `body(head, first, length, thread)` for each.
template <class Body>
void for_each_chunk(const Workspace& workspace, Index heads, Index count, Index max_length, const Body& body) {
  const Index length = task_size(workspace, count * heads, 1, max_length), chunks = ceil_div(count, length);
  workspace.device->pool.run(
      heads * chunks, [&](Index task, int thread) { body(task / chunks, task % chunks * length, length, thread); });
}

}  // namespace

Index attention_scratch(HeadShape heads) {
  return states_scratch(heads) + (heads.latent ? kKeyBlock * (heads.latent + kTransposePadding) / 2 : 0);
}

void attend_one_token(const Workspace& workspace, HeadShape shape, KvPages kv, const Query& query, Index heads,
                      float scale, Rows input, Rows output, int thread) {
  AttentionTask task{};
  task.queries = &query, task.count = 1;
  task.group_size = heads, task.size = shape.size, task.latent = shape.latent;
  task.window = std::numeric_limits<Index>::max(), task.scale = scale;
  task.kv = kv, task.input = input, task.output = output;
  task.state_size = state_size(shape);
  task.scratch = workspace.scratch.row(thread);
  task.transposed_values = reinterpret_cast<std::int16_t*>(task.scratch + states_scratch(shape));
  task.end_block = query.position / kKeyBlock + 1;
  workspace.device->kernels.attention(task);
}

void RopeCosSin::check(const Workspace& workspace) const {
  const Index pairs = output->width() / 2;
  const bool has_long = frequencies->size() == 2 * pairs;
  require_shape(workspace, *output, RowKind::kTokens, 2 * (has_long ? pairs : frequencies->size()));
  require(axes.empty() || std::ssize(axes) == pairs, "RoPE needs an axis for each frequency, or no axes");
  for (const Index axis : axes) require_below(axis, kRotaryAxes, "rotary axis");
}

void RopeCosSin::run(const Workspace& workspace, const Step& step) const {
  const Index pairs = output->width() / 2, long_offset = frequencies->size() - pairs;
  for_each_row(workspace, step.rows(RowKind::kTokens), kCheapRowsPerTask, [&](Index row, int) {
    float* cos_sin = output->row(row);
    const float* token_frequencies = frequencies->data() + (step.uses_long_rope(row) ? long_offset : 0);
    for (Index i = 0; i < pairs; ++i) {
      const Index position = axes.empty() ? step.token(row).position : step.rotary_position(axes[i], row);
      const float angle = static_cast<float>(position) * token_frequencies[i];
      cos_sin[i] = std::cos(angle) * scale;
      cos_sin[pairs + i] = std::sin(angle) * scale;
    }
  });
}

void RopeStore::check(const Workspace& workspace) const {
  const HeadShape heads = require_layer(workspace, layer);
  require(!key == !heads.latent, "latent heads need latent_store, and other heads need rope_store");
  const Index input_heads = heads.query + (key || queries_only ? 0 : 2 * heads.kv);
  const RowKind row_kind = queries_only ? input->row_kind() : RowKind::kTokens;
  require_shape(workspace, *input, row_kind, input_heads * heads.size);
  require(!(key && queries_only), "latent heads cannot read another layer's KV");
  if (key) require_shape(workspace, *key, RowKind::kTokens, heads.size);
  require_shape(workspace, *cos_sin, row_kind, std::min(cos_sin->width(), heads.size - heads.latent) / 2 * 2);
  require_shape(workspace, *output, row_kind, heads.query * heads.size);
  require(!key || (key_norm.weight && !query_norm.weight), "latent heads need a key norm, and take no query norm");
  require_size(query_norm.weight, heads.size);
  require_size(key_norm.weight, value_size(heads));
  require_size(value_norm.weight, heads.size);
}

void RopeStore::run(const Workspace& workspace, const Step& step) const {
  HeadShape heads = workspace.pools[layer.group].heads();
  if (queries_only) heads.kv = 0;
  const Index rows = step.rows(input->row_kind());
  const auto store = key ? workspace.device->kernels.latent_store : workspace.device->kernels.rope_store;
  for_each_row(workspace, rows, task_size(workspace, rows, 2, kPageTokens), [&](Index row, int thread) {
    const Index token_row = input->row_kind() == RowKind::kTokens ? row : step.token_of_logits_row(row);
    const Query& token = step.token(token_row, layer.group);
    store({
        .input = input->row(row),
        .keys = key ? key->row(row) : input->row(row) + heads.query * heads.size,
        .cos_sin = cos_sin->row(row),
        .pairs = cos_sin->width() / 2,
        .heads = heads,
        .query_norm = query_norm.view(),
        .key_norm = key_norm.view(),
        .value_norm = value_norm.view(),
        .queries = output->row(row),
        .kv = workspace.pools[layer.group].head_pages(layer.index, 0),
        .page = token.pages[token.position / kPageTokens],
        .head_stride = KvPool::kSlabPages,
        .slot = token.position % kPageTokens,
        .scratch = workspace.scratch.row(thread),
    });
  });
}

void Attention::check(const Workspace& workspace) const {
  const HeadShape heads = require_layer(workspace, layer);
  require(scale > 0 && cap >= 0, "attention's scale must be positive, and its cap must not be negative");
  require(lookahead_block <= 1 || !workspace.pools[layer.group].window(),
          "bidirectional attention cannot have a sliding window");
  require_size(sinks, heads.query);
  require(distance.max_distance >= 0 && distance.max_distance <= std::numeric_limits<std::int32_t>::max(),
          "attention's maximum distance is out of range");
  require(!distance.bias || distance.buckets.size() % 2 == 1, "a relative bias needs an odd number of offsets");
  for (const Index bucket : distance.buckets) {
    require_below(bucket, distance.bias ? distance.bias->size() / heads.query : 0, "bucket");
  }
  require_shape(workspace, *queries, output->row_kind(), heads.query * heads.size);
  require_shape(workspace, *output, queries->row_kind(), heads.query * value_size(heads));
}

// Normally each task computes a few queries of one KV head over all their keys. With split-KV, a first parallel loop
// computes a state for each block of keys, and a second one merges those states.
void Attention::run(const Workspace& workspace, const Step& step) const {
  const KvPool& kv = workspace.pools[layer.group];
  const HeadShape heads = kv.heads();
  const std::vector<Query> with_lookahead = queries_with_lookahead(*this, step);
  const std::span<const Query> all_queries =
      with_lookahead.empty() ? step.queries(queries->row_kind(), layer.group) : with_lookahead;
  const Index count = std::ssize(all_queries), group_size = heads.query / heads.kv;
  if (count == 0) return;
  const Index pool_window = kv.window() ? kv.window() : std::numeric_limits<Index>::max();
  const Index window = distance.max_distance ? std::min(pool_window, distance.max_distance + 1) : pool_window;
  std::vector<float> bias_storage;
  const Rows bias = distance.bias ? expand_bias(distance, heads.query, all_queries, bias_storage) : Rows{};
  const std::pair<Index, Index> visible = visible_blocks(all_queries, window);
  const Index blocks = visible.second - visible.first, stride = blocks * state_size(heads);
  const bool split_keys = should_split_keys(workspace, heads, count, blocks);
  float* states = split_keys ? workspace.states.reserve<float>(count * heads.query * stride) : nullptr;

  const auto task_for = [&](Index head, Index first, Index max_count, int thread) {
    const std::span<const Query> task_queries = all_queries.subspan(first, std::min(max_count, count - first));
    const auto [first_block, end_block] = visible_blocks(task_queries, window);
    return AttentionTask{
        .queries = task_queries.data(),
        .count = std::ssize(task_queries),
        .group_size = group_size,
        .size = heads.size,
        .latent = heads.latent,
        .window = window,
        .has_gaps = step.has_gaps(layer.group),
        .scale = scale,
        .cap = cap,
        .sinks = sinks ? sinks->data() + head * group_size : nullptr,
        .bias = {bias.data ? bias.data + head * group_size * bias.stride : nullptr, bias.stride},
        .kv = kv.head_pages(layer.index, head),
        .input = queries->from(0, head * group_size * heads.size),
        .output = output->from(0, head * group_size * value_size(heads)),
        .state_size = state_size(heads),
        .scratch = workspace.scratch.row(thread),
        .transposed_values = reinterpret_cast<std::int16_t*>(workspace.scratch.row(thread) + states_scratch(heads)),
        .first_block = first_block,
        .end_block = end_block,
        .base_block = visible.first,
        .states = {split_keys ? states + (head * count + first) * group_size * stride : nullptr, stride},
    };
  };
  const Kernels& kernels = workspace.device->kernels;
  if (split_keys) {
    for_each_chunk(workspace, heads.kv, blocks, kMaxBlocks, [&](Index head, Index first, Index max_count, int thread) {
      AttentionTask task = task_for(head, 0, count, thread);
      task.first_block += first;
      task.end_block = task.first_block + max_count;
      kernels.attention(task);
    });
  }
  const Index per_task = max_queries(heads);
  for_each_chunk(workspace, heads.kv, count, per_task, [&](Index head, Index first, Index max_count, int thread) {
    (split_keys ? kernels.merge_attention : kernels.attention)(task_for(head, first, max_count, thread));
  });
}

}  // namespace headrace
