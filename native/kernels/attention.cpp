// Causal attention over pages.
//
// A row is one query head of one token. It makes a summary of each block of keys, which depends on nothing but the keys
// up to its own position, and absorbs the summaries in order. Who shares a tile or a task therefore changes nothing.
#include "kernels/attention_block.h"
#include "kernels/entries.h"
#include "kernels/tile.h"

namespace headrace::HEADRACE_ISA {
namespace {

// The scratch holds a tile's summaries of one block, each row's of all its keys so far, and then the queries.
Index row_count(const AttentionTask& task) { return task.count * task.group; }
// The queries are padded to an odd number of cache lines, so that their pairs do not compete for one cache set.
Index padded_rows(const AttentionTask& task) { return (ceil_div(row_count(task), 16) | 1) * 16; }
Rows summaries_in_scratch(const AttentionTask& task) { return {task.scratch, task.summary_size}; }
Summary& running(const AttentionTask& task, Index row) {
  return summary_at(summaries_in_scratch(task), kAttendingRows + row);
}
float* query_units(const AttentionTask& task) {
  return task.scratch + (kAttendingRows + row_count(task)) * task.summary_size;
}
std::int16_t* query_pairs(const AttentionTask& task) {
  return reinterpret_cast<std::int16_t*>(query_units(task) + row_count(task));
}

float* head_of(const AttentionTask& task, Rows rows, Index query, Index head) {
  return rows.data + task.queries[query].row * rows.stride + head * task.size;
}

void clear(Summary& summary, Index size) {
  summary = {-__FLT_MAX__, 0, 1};
  for (Index i = 0; i < size; i += kLanes) store(summary.mix() + i, Floats{});
}

void absorb(Summary& all, Summary& block, Index size) {
  const float peak = block.peak > all.peak ? block.peak : all.peak;
  const Floats fade = exp2(splat(all.peak - peak)), gain = exp2(splat(block.peak - peak)), unit = gain * block.unit;
  all.peak = peak;
  all.total_weight = all.total_weight * fade[0] + block.total_weight * gain[0];
  for (Index i = 0; i < size; i += kLanes) {
    store(all.mix() + i, multiply_add(load(block.mix() + i), unit, load(all.mix() + i) * fade));
  }
}

void conclude(Summary& all, Index size, float* output) {
  const float factor = 1 / all.total_weight;
  for (Index i = 0; i < size; i += kLanes) store_first(size - i, output + i, load(all.mix() + i) * factor);
}

// The queries from `first` to `end`, which have the block of keys at `start` in common.
struct Party {
  Index start, first, end;

  explicit operator bool() const { return first < end; }
};

Index keys_seen(const Query& query, Index start) { return min(query.position + 1 - start, kKeyBlock); }

// Whether `next` sees all that `query` sees of the block at `start`, in the same pages.
bool shares_block(const Query& query, const Query& next, Index start) {
  const Index keys = keys_seen(query, start), page = start / kPageTokens;
  if (keys_seen(next, start) < keys) return false;
  return query.pages == next.pages ||
         __builtin_memcmp(query.pages + page, next.pages + page, ceil_div(keys, kPageTokens) * sizeof(Index)) == 0;
}

// The first party at `start` among the queries from `first` on, or an empty one.
Party find_party(const AttentionTask& task, Index start, Index first) {
  if (start == task.end_block * kKeyBlock) return {};
  while (first < task.count && task.queries[first].position < start) ++first;
  Index end = min(first + 1, task.count);
  while (end < task.count && shares_block(task.queries[end - 1], task.queries[end], start)) ++end;
  return {start, first, end};
}

Index page_count(const AttentionTask& task, Party party) {
  return party ? ceil_div(keys_seen(task.queries[party.end - 1], party.start), kPageTokens) : 0;
}

Index place_of(const AttentionTask& task, Party party, Index page) {
  return task.queries[party.end - 1].pages[party.start / kPageTokens + page];
}

const std::byte* page_of(const AttentionTask& task, Party party, Index page) {
  return task.kv.numbers + place_of(task, party, page) * task.kv.page_bytes;
}

// Fetches the units of a party's pages, and the whole of those from `first_whole` on.
void fetch_pages(const AttentionTask& task, Party party, Index first_whole) {
  Pace pace(true);
  for (Index page = 0, pages = page_count(task, party); page < pages; ++page) {
    const PageUnits& units = task.kv.units[place_of(task, party, page)];
    fetch_lines<1>(units.keys);
    fetch_lines<1>(units.values);
    if (page < first_whole) continue;
    const std::byte* start = page_of(task, party, page);
    for (Index i = 0; i < task.kv.page_bytes; i += kCacheLine) {
      fetch_lines<1>(start + i);
      pace.fetched<kCacheLine * 3 / 2>();  // nothing else takes time here
    }
  }
}

// `seen` tells how many of the block's keys each row sees. It never falls from one row to the next.
template <class Number>
void summarize(const AttentionTask& task, const KeyBlock& block, Index first_row, Index height, const Index* seen,
               Rows summaries) {
  alignas(kCacheLine) float scores[kAttendingRows * kScoreStride];
  alignas(kCacheLine) std::int16_t weights[kAttendingRows * kKeyBlock];
  const Index keys = seen[height - 1];
  with_constant<kAttendingRows>(height, [&]<int Height>(Constant<Height>) {
    score_keys<Number, Height>(block, keys, query_pairs(task) + 2 * first_row, padded_rows(task), scores);
  });
  soften(block, keys, height, seen, query_units(task) + first_row, scores, weights, summaries);
  with_constant<kAttendingRows>(
      height, [&]<int Height>(Constant<Height>) { mix_values<Number, Height>(block, keys, weights, summaries); });
}

void attend_block(const AttentionTask& task, Party party, Party next) {
  const Index pages = page_count(task, party), next_pages = min(pages, page_count(task, next));
  const Index rows = (party.end - party.first) * task.group, tiles = ceil_div(rows, kAttendingRows);
  KeyBlock block;
  block.size = task.size;
  block.fetches = next_pages > 0;
  for (Index page = 0; page < kBlockPages; ++page) {
    block.pages[page] = page_of(task, party, min(page, pages - 1));
    block.units[page] = task.kv.units + place_of(task, party, min(page, pages - 1));
  }
  fetch_pages(task, next, pages);

  Index tile = 0, query = party.first, head = 0;
  for_each_tile<kAttendingRows>(rows, [&](Index offset, Index height) {
    // The tiles take turns at fetching the next party's pages, so that memory is busy all the time.
    __builtin_memcpy(block.ahead, block.pages, sizeof block.pages);
    for (Index page = tile++; page < next_pages; page += tiles) block.ahead[page] = page_of(task, next, page);
    Index seen[kAttendingRows];
    for (Index i = 0; i < height; ++i) {
      seen[i] = keys_seen(task.queries[query], party.start);
      if (++head == task.group) head = 0, ++query;
    }
    const Index row = party.first * task.group + offset;
    const auto [kept, stride] = task.summaries;
    const Rows found = kept ? Rows{kept + row * stride + party.start / kKeyBlock * task.summary_size, stride}
                            : summaries_in_scratch(task);
    (task.kv.int8 ? summarize<std::int8_t> : summarize<std::int16_t>)(task, block, row, height, seen, found);
    if (kept) return;
    for (Index i = 0; i < height; ++i) absorb(running(task, row + i), summary_at(found, i), task.size);
  });
}

void begin_row(const AttentionTask& task, Index row, Index query, Index head) {
  const float* later = head_of(task, task.input, min(query + 2, task.count - 1), head);
  for (Index i = 0; i < task.size; i += kCacheLine / sizeof(float)) {
    fetch_lines<1>(later + i);
    if (!task.summaries.data) fetch_lines<1>(head_of(task, task.output, query, head) + i);
  }
  auto* numbers = reinterpret_cast<std::int16_t*>(task.scratch);
  const float unit = shorts::quantize(head_of(task, task.input, query, head), task.size, shorts::kLargest, numbers);
  query_units(task)[row] = unit * task.scale * kLog2E;  // so that scores are powers of two
  std::int16_t* pairs = query_pairs(task) + 2 * row;
  for (Index i = 0, size = task.size, rows = padded_rows(task); i < size; i += 2) {
    __builtin_memcpy(pairs + i * rows, numbers + i, 2 * sizeof *pairs);
  }
  clear(running(task, row), task.size);
}

// Calls `body(row, query, head)`.
template <class Body>
void for_each_head(const AttentionTask& task, Body body) {
  for (Index query = 0; query < task.count; ++query) {
    for (Index head = 0; head < task.group; ++head) body(query * task.group + head, query, head);
  }
}

}  // namespace

void attention(const AttentionTask& task) {
  Party party = find_party(task, task.first_block * kKeyBlock, 0);
  fetch_pages(task, party, 0);
  for_each_head(task, [&](Index row, Index query, Index head) { begin_row(task, row, query, head); });
  for (Party next; party; party = next) {
    next = find_party(task, party.start, party.end);
    if (!next) next = find_party(task, party.start + kKeyBlock, 0);
    attend_block(task, party, next);
  }
  if (task.summaries.data) return;
  for_each_head(task, [&](Index row, Index query, Index head) {
    conclude(running(task, row), task.size, head_of(task, task.output, query, head));
  });
}

void merge_attention(const AttentionTask& task) {
  for_each_head(task, [&](Index row, Index query, Index head) {
    const Rows blocks{task.summaries.data + row * task.summaries.stride, task.summary_size};
    Summary& all = running(task, 0);
    clear(all, task.size);
    for (Index block = 0; block <= task.queries[query].position / kKeyBlock; ++block) {
      absorb(all, summary_at(blocks, block), task.size);
    }
    conclude(all, task.size, head_of(task, task.output, query, head));
  });
}

}  // namespace headrace::HEADRACE_ISA
