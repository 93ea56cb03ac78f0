// Causal attention over pages.
//
// A row is one query head of one token. It makes a summary of each block of keys, which depends on nothing but the keys
// that it sees there, and absorbs the summaries in order. Who shares a tile or a task therefore changes nothing.
#include "kernels/attention_latent.h"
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
// A latent head's query has a unit for each of its two parts.
float* query_units(const AttentionTask& task, Index part) {
  return task.scratch + (kAttendingRows + row_count(task)) * task.summary_size + part * row_count(task);
}
std::int16_t* query_pairs(const AttentionTask& task) { return reinterpret_cast<std::int16_t*>(query_units(task, 2)); }

Index value_size(const AttentionTask& task) { return task.latent ? task.latent : task.size; }

const float* input_of(const AttentionTask& task, Index query, Index head) {
  return task.input.data + task.queries[query].row * task.input.stride + head * task.size;
}

float* output_of(const AttentionTask& task, Index query, Index head) {
  return task.output.data + task.queries[query].row * task.output.stride + head * value_size(task);
}

// A sink counts as a first key, whose value is zero.
void clear(const AttentionTask& task, Summary& summary, Index head) {
  const bool sinks = task.sinks && task.sinks[head] != -kInfinity;
  summary = sinks ? Summary{task.sinks[head] * kLog2E, 1, 1} : Summary{-__FLT_MAX__, 0, 1};
  for (Index i = 0, size = value_size(task); i < size; i += kLanes) store(summary.mix() + i, Floats{});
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

Range keys_seen(const AttentionTask& task, Index query, Index start) {
  const Query& own = task.queries[query];
  const Index end = own.position + 1 - start;
  Range keys{end > task.window ? end - task.window : 0, min(end, kKeyBlock)};
  if (own.gap_end > start) {  // one that lies inside the block is left to `hide_gaps`
    if (own.gap_first <= start)
      keys.first = own.gap_end - start;
    else if (own.gap_end >= start + kKeyBlock)
      keys.end = min(keys.end, own.gap_first - start);
  }
  return keys;
}

void hide_gaps(const AttentionTask& task, Index start, Index first_row, Index height, float* scores) {
  for (Index row = 0; row < height; ++row) {
    const Query& query = task.queries[(first_row + row) / task.group];
    if (query.gap_first <= start || query.gap_end >= start + kKeyBlock) continue;
    for (Index key = query.gap_first; key < query.gap_end; ++key) scores[row * kScoreStride + key - start] = -kInfinity;
  }
}

// Whether the query at the party's end sees some of the block, and none of it earlier than the one before it does. It
// must also have the party's pages.
bool joins(const AttentionTask& task, Party party) {
  const Range last = keys_seen(task, party.end - 1, party.start), own = keys_seen(task, party.end, party.start);
  if (own.first < last.first || own.end < last.end || own.first >= own.end) return false;
  const Index *theirs = task.queries[party.end - 1].pages, *its = task.queries[party.end].pages;
  if (theirs == its) return true;
  const Index first = (party.start + keys_seen(task, party.first, party.start).first) / kPageTokens;
  const Index end = ceil_div(party.start + last.end, kPageTokens);
  return __builtin_memcmp(theirs + first, its + first, (end - first) * sizeof(Index)) == 0;
}

// The first party at `start` among the queries from `first` on, or else in a later block, or else an empty one.
Party find_party(const AttentionTask& task, Index start, Index first) {
  for (; start < task.end_block * kKeyBlock; start += kKeyBlock, first = 0) {
    for (; first < task.count; ++first) {
      if (const Range keys = keys_seen(task, first, start); keys.first >= keys.end) continue;
      Party party{start, first, first + 1};
      while (party.end < task.count && joins(task, party)) ++party.end;
      return party;
    }
  }
  return {};
}

// The pages of its block that a party sees.
Range pages_seen(const AttentionTask& task, Party party) {
  if (!party) return {};
  return {keys_seen(task, party.first, party.start).first / kPageTokens,
          ceil_div(keys_seen(task, party.end - 1, party.start).end, kPageTokens)};
}

Index place_of(const AttentionTask& task, Party party, Index page) {
  return task.queries[party.end - 1].pages[party.start / kPageTokens + page];
}

const std::byte* page_of(const AttentionTask& task, Party party, Index page) {
  return task.kv.numbers + place_of(task, party, page) * task.kv.page_bytes;
}

// Fetches the units of a party's pages, and the whole of those outside `later`.
void fetch_pages(const AttentionTask& task, Party party, Range later) {
  Pace pace(true);
  for (auto [page, end] = pages_seen(task, party); page < end; ++page) {
    const PageUnits& units = task.kv.units[place_of(task, party, page)];
    fetch_lines<1>(units.keys);
    fetch_lines<1>(units.values);
    if (page >= later.first && page < later.end) continue;
    const std::byte* start = page_of(task, party, page);
    for (Index i = 0; i < task.kv.page_bytes; i += kCacheLine) {
      fetch_lines<1>(start + i);
      pace.fetched<kCacheLine * 3 / 2>();  // nothing else takes time here
    }
  }
}

// `seen` tells which of the block's keys each row sees. Neither end of that falls from one row to the next.
// `values` is the block itself, unless the head is latent.
template <class Number>
void summarize(const AttentionTask& task, const KeyBlock& block, const KeyBlock& values, Index first_row, Index height,
               const Range* seen, Rows summaries) {
  static constexpr float kOnes[kAttendingRows] = {1, 1, 1, 1, 1, 1};
  alignas(kCacheLine) float scores[2][kAttendingRows * kScoreStride];
  alignas(kCacheLine) std::int16_t weights[kAttendingRows * kKeyBlock];
  const Range keys{seen[0].first / (kAtOnce * kLanes) * (kAtOnce * kLanes), seen[height - 1].end};
  const auto score = [&](Part part, float* found) {
    with_constant<kAttendingRows>(height, [&]<int Height>(Constant<Height>) {
      score_keys<Number, Height>(block, part, keys, query_pairs(task) + 2 * first_row, padded_rows(task), found);
    });
  };
  const auto mix = [&](Part part, Index column) {
    with_constant<kAttendingRows>(height, [&]<int Height>(Constant<Height>) {
      mix_values<Number, Height>(values, part, keys, weights, {summaries.data + column, summaries.stride});
    });
  };

  const float* units = query_units(task, 0) + first_row;
  score({task.latent, task.size - task.latent, &PageUnits::keys}, scores[0]);
  if (task.latent) {
    score({0, task.latent, &PageUnits::values}, scores[1]);
    for (Index row = 0; row < height; ++row) {
      add_scores(keys, scores[0] + row * kScoreStride, units[row], scores[1] + row * kScoreStride,
                 query_units(task, 1)[first_row + row]);
    }
    units = kOnes;
  }
  if (task.cap) {
    for (Index row = 0; row < height; ++row) {
      cap_scores(keys, scores[0] + row * kScoreStride, units[row], task.cap * kLog2E);
    }
    units = kOnes;
  }
  if (task.has_gaps) hide_gaps(task, block.start, first_row, height, scores[0]);
  soften(block, keys, height, seen, units, scores[0], weights, summaries);
  if (!task.latent) mix({task.size, task.size, &PageUnits::values}, 0);
  for (Index column = 0; column < task.latent; column += kStripColumns) mix(strip_at(column, task.latent), column);
}

void attend_block(const AttentionTask& task, Party party, Party next) {
  const Range pages = pages_seen(task, party), next_pages = pages_seen(task, next);
  const Range ahead{pages.first > next_pages.first ? pages.first : next_pages.first, min(pages.end, next_pages.end)};
  const Index rows = (party.end - party.first) * task.group, tiles = ceil_div(rows, kAttendingRows);
  KeyBlock block, values;
  block.start = party.start;
  block.fetches = ahead.first < ahead.end;
  for (Index page = 0; page < kBlockPages; ++page) {
    block.pages[page] = page_of(task, party, clamp(page, pages));
    block.units[page] = task.kv.units + place_of(task, party, clamp(page, pages));
  }
  fetch_pages(task, next, ahead);
  if (task.latent) turn_block(task, block, pages, values);

  Index tile = 0, query = party.first, head = 0;
  for_each_tile<kAttendingRows>(rows, [&](Index offset, Index height) {
    // The tiles take turns at fetching the next party's pages, so that memory is busy all the time.
    __builtin_memcpy(block.ahead, block.pages, sizeof block.pages);
    for (Index page = ahead.first + tile++; page < ahead.end; page += tiles)
      block.ahead[page] = page_of(task, next, page);
    Range seen[kAttendingRows];
    for (Index i = 0; i < height; ++i) {
      seen[i] = keys_seen(task, query, party.start);
      if (++head == task.group) head = 0, ++query;
    }
    const Index row = party.first * task.group + offset, place = party.start / kKeyBlock - task.base_block;
    const auto [kept, stride] = task.summaries;
    const Rows found =
        kept ? Rows{kept + row * stride + place * task.summary_size, stride} : summaries_in_scratch(task);
    (task.kv.int8 ? summarize<std::int8_t> : summarize<std::int16_t>)(task, block, task.latent ? values : block, row,
                                                                      height, seen, found);
    if (kept) return;
    for (Index i = 0; i < height; ++i) absorb(running(task, row + i), summary_at(found, i), value_size(task));
  });
}

void begin_row(const AttentionTask& task, Index row, Index query, Index head) {
  const float* later = input_of(task, min(query + 2, task.count - 1), head);
  for (Index i = 0; i < task.size; i += kCacheLine / sizeof(float)) {
    fetch_lines<1>(later + i);
    if (!task.summaries.data) fetch_lines<1>(output_of(task, query, head) + i);
  }
  auto* numbers = reinterpret_cast<std::int16_t*>(task.scratch);
  const auto round = [&](Index part, Index first, Index size) {
    const float unit = shorts::quantize(input_of(task, query, head) + first, size, shorts::kLargest, numbers + first);
    query_units(task, part)[row] = unit * task.scale * kLog2E;  // so that scores are powers of two
  };
  if (task.latent) round(1, 0, task.latent);
  round(0, task.latent, task.size - task.latent);
  std::int16_t* pairs = query_pairs(task) + 2 * row;
  for (Index i = 0, size = task.size, rows = padded_rows(task); i < size; i += 2) {
    __builtin_memcpy(pairs + i * rows, numbers + i, 2 * sizeof *pairs);
  }
  clear(task, running(task, row), head);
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
  fetch_pages(task, party, {});
  for_each_head(task, [&](Index row, Index query, Index head) { begin_row(task, row, query, head); });
  for (Party next; party; party = next) {
    next = find_party(task, party.start, party.end);
    attend_block(task, party, next);
  }
  if (task.summaries.data) return;
  for_each_head(task, [&](Index row, Index query, Index head) {
    conclude(running(task, row), value_size(task), output_of(task, query, head));
  });
}

void merge_attention(const AttentionTask& task) {
  for_each_head(task, [&](Index row, Index query, Index head) {
    const Rows blocks{task.summaries.data + row * task.summaries.stride, task.summary_size};
    Summary& all = running(task, 0);
    clear(task, all, head);
    const Index last = task.queries[query].position / kKeyBlock;
    for (Index block = keys_seen(task, query, 0).first / kKeyBlock; block <= last; ++block) {
      if (const Range keys = keys_seen(task, query, block * kKeyBlock); keys.first >= keys.end) continue;
      absorb(all, summary_at(blocks, block - task.base_block), value_size(task));
    }
    conclude(all, value_size(task), output_of(task, query, head));
  });
}

}  // namespace headrace::HEADRACE_ISA
