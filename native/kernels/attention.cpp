// Causal paged attention, with an online softmax as in FlashAttention.
//
// A task (`AttentionTask` in attention.h) is one thread's work for one KV head and a few tokens, which are called its
// queries. A row is one query head of one such token, and a tile is a few rows that are computed together.
//
// A task first quantizes its rows to int16. It then walks over the keys in blocks of kKeyBlock positions. Within a
// block, adjacent queries that have the same KV pages form a run, and the run reads those pages from memory only once.
//
// For each block, a row computes an `AttentionState`: the running maximum, denominator and output of an online softmax
// over that block alone. The row merges these states in the order of the blocks. A row's result is therefore the same
// whichever other rows share its tile or its task.
#include "kernels/attention_latent.h"
#include "kernels/entry_points.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

// The next few functions lay out `task.scratch`. It holds, in order: one tile's states for the current block, each
// row's running state, the scales of the quantized queries, and the quantized queries themselves.
Index row_count(const AttentionTask& task) { return task.count * task.group_size; }
// The quantized queries are stored as [size / 2][rows][2]. The rows are padded to an odd number of cache lines, so that
// the successive element pairs of one row do not all map to the same cache set.
Index padded_rows(const AttentionTask& task) { return (ceil_div(row_count(task), 16) | 1) * 16; }
Rows scratch_states(const AttentionTask& task) { return {task.scratch, task.state_size}; }
AttentionState& running_state(const AttentionTask& task, Index row) {
  return state_at(scratch_states(task), kAttentionTileRows + row);
}
// Returns each row's query scale. A latent (MLA) head is quantized in two slices: slice 0 is the RoPE part, and slice 1
// is the latent part. Any other head has only slice 0.
float* query_scales(const AttentionTask& task, Index slice) {
  return task.scratch + (kAttentionTileRows + row_count(task)) * task.state_size + slice * row_count(task);
}
std::int16_t* query_pairs(const AttentionTask& task) { return reinterpret_cast<std::int16_t*>(query_scales(task, 2)); }

Index value_size(const AttentionTask& task) { return task.latent ? task.latent : task.size; }

const float* input_of(const AttentionTask& task, Index query, Index head) {
  return task.input.data + task.queries[query].row * task.input.stride + head * task.size;
}

float* output_of(const AttentionTask& task, Index query, Index head) {
  return task.output.data + task.queries[query].row * task.output.stride + head * value_size(task);
}

// An attention sink counts as a first key, whose value is zero.
void init_state(const AttentionTask& task, AttentionState& state, Index head) {
  const bool sinks = task.sinks && task.sinks[head] != -kInfinity;
  state = sinks ? AttentionState{task.sinks[head] * kLog2E, 1, 1} : AttentionState{-__FLT_MAX__, 0, 1};
  for (Index i = 0, size = value_size(task); i < size; i += kLanes) store(state.accumulator() + i, Floats{});
}

// Adds one block's state to a row's running state, after rescaling both to their common maximum score.
void merge_state(AttentionState& total, AttentionState& block, Index size) {
  const float max_score = block.max_score > total.max_score ? block.max_score : total.max_score;
  const Floats old_factor = exp2(splat(total.max_score - max_score)),
               new_factor = exp2(splat(block.max_score - max_score)), scale = new_factor * block.scale;
  total.max_score = max_score;
  total.weight_sum = total.weight_sum * old_factor[0] + block.weight_sum * new_factor[0];
  for (Index i = 0; i < size; i += kLanes) {
    store(total.accumulator() + i,
          multiply_add(load(block.accumulator() + i), scale, load(total.accumulator() + i) * old_factor));
  }
}

void write_output(AttentionState& total, Index size, float* output) {
  const float factor = 1 / total.weight_sum;
  for (Index i = 0; i < size; i += kLanes) store_first(size - i, output + i, load(total.accumulator() + i) * factor);
}

// The queries from `first` to `end`, which share the block of keys at position `start`.
struct QueryRun {
  Index start, first, end;

  explicit operator bool() const { return first < end; }
};

// Returns the keys that a query attends to in the block at position `start`, as offsets from `start`.
Range visible_keys(const AttentionTask& task, Index query, Index start) {
  const Query& current = task.queries[query];
  const Index end = current.position + 1 - start;
  Range keys{end > task.window ? end - task.window : 0, min(end + current.lookahead, kKeyBlock)};
  if (current.gap_end > start) {  // `mask_gaps` handles a gap that lies strictly inside the block
    if (current.gap_first <= start)
      keys.first = current.gap_end - start;
    else if (current.gap_end >= start + kKeyBlock)
      keys.end = min(keys.end, current.gap_first - start);
  }
  return keys;
}

// Sets the scores of the keys in each row's gap (see `Query`) to -inf, if the gap lies strictly inside the block.
void mask_gaps(const AttentionTask& task, Index start, Index first_row, Index tile_rows, float* scores) {
  for (Index row = 0; row < tile_rows; ++row) {
    const Query& query = task.queries[(first_row + row) / task.group_size];
    if (query.gap_first <= start || query.gap_end >= start + kKeyBlock) continue;
    for (Index key = query.gap_first; key < query.gap_end; ++key) scores[row * kScoreStride + key - start] = -kInfinity;
  }
}

// Returns whether the query after the run can join it. That query must attend to some of the block, have the run's
// pages, and have a key range that neither starts nor ends before the previous query's.
bool extends_run(const AttentionTask& task, QueryRun run) {
  const Range previous = visible_keys(task, run.end - 1, run.start), current = visible_keys(task, run.end, run.start);
  if (current.first < previous.first || current.end < previous.end || current.first >= current.end) return false;
  const Index *run_pages = task.queries[run.end - 1].pages, *query_pages = task.queries[run.end].pages;
  if (run_pages == query_pages) return true;
  const Index first = (run.start + visible_keys(task, run.first, run.start).first) / kPageTokens;
  const Index end = ceil_div(run.start + previous.end, kPageTokens);
  return __builtin_memcmp(run_pages + first, query_pages + first, (end - first) * sizeof(Index)) == 0;
}

// Returns the next run: in the block at `start` from query `first` on, or else in a later block, or else an empty run.
QueryRun find_run(const AttentionTask& task, Index start, Index first) {
  for (; start < task.end_block * kKeyBlock; start += kKeyBlock, first = 0) {
    for (; first < task.count; ++first) {
      if (const Range keys = visible_keys(task, first, start); keys.first >= keys.end) continue;
      QueryRun run{start, first, first + 1};
      while (run.end < task.count && extends_run(task, run)) ++run.end;
      return run;
    }
  }
  return {};
}

// Returns the range of KV pages that a run attends to, counted from the first page of the run's block.
Range visible_pages(const AttentionTask& task, QueryRun run) {
  if (!run) return {};
  return {visible_keys(task, run.first, run.start).first / kPageTokens,
          ceil_div(visible_keys(task, run.end - 1, run.start).end, kPageTokens)};
}

Index page_index(const AttentionTask& task, QueryRun run, Index page) {
  return task.queries[run.end - 1].pages[run.start / kPageTokens + page];
}

const std::byte* page_data(const AttentionTask& task, QueryRun run, Index page) {
  return task.kv.data + page_index(task, run, page) * task.kv.page_bytes;
}

// Prefetches the scales and the data of a run's KV pages. The data of the pages in the range `deferred` is skipped,
// because `attend_block` prefetches those pages bit by bit while it computes the previous run.
void prefetch_run(const AttentionTask& task, QueryRun run, Range deferred) {
  PrefetchThrottle throttle(true);
  for (auto [page, end] = visible_pages(task, run); page < end; ++page) {
    const PageScales& scales = task.kv.scales[page_index(task, run, page)];
    prefetch_lines<1>(scales.keys);
    prefetch_lines<1>(scales.values);
    if (page >= deferred.first && page < deferred.end) continue;
    const std::byte* start = page_data(task, run, page);
    for (Index i = 0; i < task.kv.page_bytes; i += kCacheLine) {
      prefetch_lines<1>(start + i);
      throttle.wait_for<kCacheLine * 3 / 2>();  // this loop has no other work to slow it down
    }
  }
}

// Computes the attention state of each row of a tile, for one block of keys. `visible` holds the range of keys that
// each row attends to, and neither the start nor the end of that range decreases from one row to the next. `values` is
// the same as `block`, except for a latent head, whose values have been transposed into scratch memory.
template <class Element>
void compute_block_states(const AttentionTask& task, const KeyBlock& block, const KeyBlock& values, Index first_row,
                          Index tile_rows, const Range* visible, Rows states) {
  static constexpr float kOnes[kAttentionTileRows] = {1, 1, 1, 1, 1, 1};
  alignas(kCacheLine) float scores[2][kAttentionTileRows * kScoreStride];
  alignas(kCacheLine) std::int16_t weights[kAttentionTileRows * kKeyBlock];
  const Range keys{visible[0].first / (kSoftmaxVectors * kLanes) * (kSoftmaxVectors * kLanes),
                   visible[tile_rows - 1].end};
  const auto score = [&](HeadSlice slice, float* results) {
    with_constant<kAttentionTileRows>(tile_rows, [&]<int TileRows>(Constant<TileRows>) {
      compute_scores<Element, TileRows>(block, slice, keys, query_pairs(task) + 2 * first_row, padded_rows(task),
                                        results);
    });
  };
  const auto accumulate = [&](HeadSlice slice, Index column) {
    with_constant<kAttentionTileRows>(tile_rows, [&]<int TileRows>(Constant<TileRows>) {
      accumulate_values<Element, TileRows>(values, slice, keys, weights, {states.data + column, states.stride});
    });
  };

  const float* scales = query_scales(task, 0) + first_row;
  score({task.latent, task.size - task.latent, &PageScales::keys}, scores[0]);
  if (task.latent) {
    score({0, task.latent, &PageScales::values}, scores[1]);
    for (Index row = 0; row < tile_rows; ++row) {
      add_scores(keys, scores[0] + row * kScoreStride, scales[row], scores[1] + row * kScoreStride,
                 query_scales(task, 1)[first_row + row]);
    }
    scales = kOnes;
  }
  if (task.bias.data) {
    for (Index row = 0; row < tile_rows; ++row) {
      const Index query = (first_row + row) / task.group_size, head = (first_row + row) % task.group_size;
      const float* bias = task.bias.data + head * task.bias.stride + (block.start - task.queries[query].position);
      add_scores(keys, scores[0] + row * kScoreStride, scales[row], bias, kLog2E);
    }
    scales = kOnes;
  }
  if (task.cap) {
    for (Index row = 0; row < tile_rows; ++row) {
      soft_cap_scores(keys, scores[0] + row * kScoreStride, scales[row], task.cap * kLog2E);
    }
    scales = kOnes;
  }
  if (task.has_gaps) mask_gaps(task, block.start, first_row, tile_rows, scores[0]);
  softmax(block, keys, tile_rows, visible, scales, scores[0], weights, states);
  if (!task.latent) accumulate({task.size, task.size, &PageScales::values}, 0);
  for (Index column = 0; column < task.latent; column += kStripColumns)
    accumulate(strip_at(column, task.latent), column);
}

// Computes one run's attention over its block of keys, tile by tile, and meanwhile prefetches the pages of `next`. The
// states are merged into the rows' running states, or, with split-KV, are left in `task.states`.
void attend_block(const AttentionTask& task, QueryRun run, QueryRun next) {
  const Range pages = visible_pages(task, run), next_pages = visible_pages(task, next);
  const Range overlap{pages.first > next_pages.first ? pages.first : next_pages.first, min(pages.end, next_pages.end)};
  const Index rows = (run.end - run.first) * task.group_size, tiles = ceil_div(rows, kAttentionTileRows);
  KeyBlock block, values;
  block.start = run.start;
  block.has_prefetches = overlap.first < overlap.end;
  for (Index page = 0; page < kBlockPages; ++page) {
    block.pages[page] = page_data(task, run, clamp(page, pages));
    block.scales[page] = task.kv.scales + page_index(task, run, clamp(page, pages));
  }
  prefetch_run(task, next, overlap);
  if (task.latent) transpose_block(task, block, pages, values);

  Index tile = 0, query = run.first, head = 0;
  for_each_tile<kAttentionTileRows>(rows, [&](Index offset, Index tile_rows) {
    // The tiles share the prefetching of the next run's pages, so that memory is busy all the time.
    __builtin_memcpy(block.prefetch_pages, block.pages, sizeof block.pages);
    for (Index page = overlap.first + tile++; page < overlap.end; page += tiles)
      block.prefetch_pages[page] = page_data(task, next, page);
    Range visible[kAttentionTileRows];
    for (Index i = 0; i < tile_rows; ++i) {
      visible[i] = visible_keys(task, query, run.start);
      if (++head == task.group_size) head = 0, ++query;
    }
    const Index row = run.first * task.group_size + offset, block_index = run.start / kKeyBlock - task.base_block;
    const auto [split_states, stride] = task.states;
    const Rows results =
        split_states ? Rows{split_states + row * stride + block_index * task.state_size, stride} : scratch_states(task);
    (task.kv.int8 ? compute_block_states<std::int8_t>
                  : compute_block_states<std::int16_t>)(task, block, task.latent ? values : block, row, tile_rows,
                                                        visible, results);
    if (split_states) return;
    for (Index i = 0; i < tile_rows; ++i)
      merge_state(running_state(task, row + i), state_at(results, i), value_size(task));
  });
}

// Quantizes one row's query into the scratch, and resets the row's running state.
void init_row(const AttentionTask& task, Index row, Index query, Index head) {
  const float* upcoming = input_of(task, min(query + 2, task.count - 1), head);
  for (Index i = 0; i < task.size; i += kCacheLine / sizeof(float)) {
    prefetch_lines<1>(upcoming + i);
    if (!task.states.data) prefetch_lines<1>(output_of(task, query, head) + i);
  }
  auto* quantized = reinterpret_cast<std::int16_t*>(task.scratch);
  const auto quantize_slice = [&](Index slice, Index first, Index size) {
    const float query_scale =
        int16::quantize(input_of(task, query, head) + first, size, int16::kMax, quantized + first);
    query_scales(task, slice)[row] = query_scale * task.scale * kLog2E;  // the softmax uses exp2
  };
  if (task.latent) quantize_slice(1, 0, task.latent);
  quantize_slice(0, task.latent, task.size - task.latent);
  std::int16_t* pairs = query_pairs(task) + 2 * row;
  for (Index i = 0, size = task.size, rows = padded_rows(task); i < size; i += 2) {
    __builtin_memcpy(pairs + i * rows, quantized + i, 2 * sizeof *pairs);
  }
  init_state(task, running_state(task, row), head);
}

// Calls `body(row, query, head)` for each query head of each of the task's tokens.
template <class Body>
void for_each_head(const AttentionTask& task, Body body) {
  for (Index query = 0; query < task.count; ++query) {
    for (Index head = 0; head < task.group_size; ++head) body(query * task.group_size + head, query, head);
  }
}

}  // namespace

void attention(const AttentionTask& task) {
  QueryRun run = find_run(task, task.first_block * kKeyBlock, 0);
  prefetch_run(task, run, {});
  for_each_head(task, [&](Index row, Index query, Index head) { init_row(task, row, query, head); });
  for (QueryRun next; run; run = next) {
    next = find_run(task, run.start, run.end);
    attend_block(task, run, next);
  }
  if (task.states.data) return;
  for_each_head(task, [&](Index row, Index query, Index head) {
    write_output(running_state(task, row), value_size(task), output_of(task, query, head));
  });
}

void merge_attention(const AttentionTask& task) {
  for_each_head(task, [&](Index row, Index query, Index head) {
    const Rows blocks{task.states.data + row * task.states.stride, task.state_size};
    AttentionState& total = running_state(task, 0);
    init_state(task, total, head);
    const Index last = (task.queries[query].position + task.queries[query].lookahead) / kKeyBlock;
    for (Index block = visible_keys(task, query, 0).first / kKeyBlock; block <= last; ++block) {
      if (const Range keys = visible_keys(task, query, block * kKeyBlock); keys.first >= keys.end) continue;
      merge_state(total, state_at(blocks, block - task.base_block), value_size(task));
    }
    write_output(total, value_size(task), output_of(task, query, head));
  });
}

}  // namespace headrace::HEADRACE_ISA
