#include "runtime/sparse.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "runtime/attention.h"

namespace headrace {
namespace {

// Sparse attention handles a step's tokens a few (a chunk) at a time. A chunk's scratch memory takes about this many
// bytes for each thread, so that the keys which it gathers stay in the CPU's caches.
constexpr Index kChunkBytes = 1 << 20;
constexpr Index kScoredKeysPerTask = 2048;
// The fewest query heads that an attention task is given. Every task must first transpose all of its token's selected
// keys into values, so smaller tasks would spend most of their time repeating that work.
constexpr Index kMinHeadsPerTask = 16;

const SparseKv& require_sparse(const Workspace& workspace, Index layer) {
  require(workspace.sparse != nullptr, "this operation needs the KV of a model with an indexer");
  require_below(layer, workspace.sparse->latent.layers(), "layer");
  return *workspace.sparse;
}

SparseToken token_at(const Workspace& workspace, const Step& step, Index row) {
  const SparseKv& kv = *workspace.sparse;
  const Query& token = step.token(row, kv.group);
  if (!kv.device.pages()) return {token.position, token.pages, nullptr, false};
  return {token.position, token.pages, step.token(row, kv.device_group).pages, step.is_buffered(row, kv.device_group)};
}

HeadShape stored_heads(const SparseKv& kv, bool latent) {
  return latent ? kv.heads : HeadShape{kv.indexer.heads, 1, kv.indexer.size, 0};
}

// Fills `selected` with the positions of the highest scores, in ascending order. Ties go to the earlier position.
void select_top_k(std::span<const float> scores, std::span<Index> selected) {
  std::vector<float> ranked(scores.begin(), scores.end());
  const auto last = ranked.begin() + std::ssize(selected) - 1;
  std::ranges::nth_element(ranked, last, std::greater());
  const float floor = *last;
  Index ties = std::count(ranked.begin(), last + 1, floor);
  for (Index position = 0, count = 0; count < std::ssize(selected); ++position) {
    if (scores[position] > floor || (scores[position] == floor && ties-- > 0)) selected[count++] = position;
  }
}

void fill_page(std::span<const std::byte* const> slots, Index size, std::byte* data, PageScales& scales) {
  constexpr Index kPair = 2 * sizeof(std::int16_t);
  scales = {};
  for (Index slot = 0; slot < std::ssize(slots); ++slot) {
    const auto [key_scale, value_scale] = *reinterpret_cast<const SlotScales*>(slots[slot]);
    const std::byte* pairs = slots[slot] + sizeof(SlotScales);
    scales.keys[slot] = key_scale, scales.values[slot] = value_scale;
    for (Index i = 0; i < size / 2; ++i) std::memcpy(data + (i * kPageTokens + slot) * kPair, pairs + i * kPair, kPair);
  }
}

// Runs `SparseAttention` on a chunk of rows at a time, in four stages that are each a parallel loop. `score` has the
// indexer score every key of a row. `find_slots` selects the best top_k, and finds where they are stored. `gather`
// copies those keys into temporary pages, and `attend` runs the ordinary attention kernel on them.
class SparseAttentionRunner {
 public:
  SparseAttentionRunner(const SparseAttention& operation, const Workspace& workspace, std::vector<SparseToken> tokens)
      : operation_(operation),
        workspace_(workspace),
        kv_(*workspace.sparse),
        pool_(workspace.device->pool),
        tokens_(std::move(tokens)),
        max_length_(std::ranges::max(tokens_, {}, &SparseToken::position).position + 1),
        pages_(ceil_div(std::min(max_length_, kv_.indexer.top_k), kPageTokens)),
        page_bytes_(kPageTokens * kv_.heads.size * sizeof(std::int16_t)),
        chunk_rows_(pool_.threads() *
                    std::max<Index>(1, kChunkBytes / (pages_ * page_bytes_ + max_length_ * sizeof(float)))),
        identity_pages_(pages_) {
    std::iota(identity_pages_.begin(), identity_pages_.end(), 0);
    const Index rows = std::min(chunk_rows_, std::ssize(tokens_));
    scores_ = workspace.sparse_scratch.scores.reserve<float>(rows * max_length_);
    slots_ = workspace.sparse_scratch.slots.reserve<const std::byte*>(rows * pages_ * kPageTokens);
    data_ = workspace.sparse_scratch.data.reserve<std::byte>(rows * pages_ * page_bytes_ + kPadding * sizeof(float));
    scales_ = workspace.sparse_scratch.scales.reserve<PageScales>(rows * pages_);
  }

  void run() {
    for (first_ = 0; first_ < std::ssize(tokens_); first_ += chunk_rows_) {
      count_ = std::min(chunk_rows_, std::ssize(tokens_) - first_);
      score();
      pool_.run(count_, [&](Index row, int) { find_slots(row); });
      gather();
      attend();
    }
  }

 private:
  Index length(Index row) const { return tokens_[first_ + row].position + 1; }
  Index num_keys(Index row) const { return std::min(length(row), kv_.indexer.top_k); }

  // Divides each row's `items` into runs, and calls `body(row, first, length, thread)` for each.
  template <class Body>
  void for_each_run(Index items, Index run, const Body& body) const {
    const Index runs = ceil_div(items, run);
    pool_.run(count_ * runs, [&](Index task, int thread) { body(task / runs, task % runs * run, run, thread); });
  }

  void score() const {
    const auto [heads, size, top_k] = kv_.indexer;
    if (max_length_ <= top_k) return;
    const Index scratch_size = padded_stride((size / 2 + 1) * round_up(heads, kIndexHeadMultiple) + size);
    float* scratch = workspace_.sparse_scratch.index.reserve<float>(pool_.threads() * scratch_size);
    for_each_run(max_length_, kScoredKeysPerTask, [&](Index row, Index first, Index max_count, int thread) {
      if (length(row) <= std::max(top_k, first)) return;
      workspace_.device->kernels.score_index({
          .queries = operation_.index_queries->row(first_ + row),
          .weights = operation_.index_weights->row(first_ + row),
          .heads = heads,
          .size = size,
          .slots = kv_.index.start(operation_.layer),
          .slot_bytes = kv_.index.slot_bytes(),
          .page_stride = kv_.index.page_stride(),
          .pages = tokens_[first_ + row].pages,
          .first = first,
          .end = std::min(first + max_count, length(row)),
          .scores = scores_ + row * max_length_,
          .scratch = scratch + thread * scratch_size,
      });
    });
  }

  void find_slots(Index row) const {
    std::vector<Index> positions(num_keys(row));
    if (num_keys(row) < length(row)) {
      select_top_k(std::span(scores_ + row * max_length_, length(row)), positions);
    } else {
      std::iota(positions.begin(), positions.end(), 0);
    }
    kv_.find_slots(operation_.layer, tokens_[first_ + row], positions, slots_ + row * pages_ * kPageTokens);
  }

  void gather() const {
    for_each_run(pages_, kKeyBlock / kPageTokens, [&](Index row, Index first, Index max_count, int) {
      for (Index page = first; page < first + max_count && page * kPageTokens < num_keys(row); ++page) {
        const Index at = row * pages_ + page, filled = std::min(kPageTokens, num_keys(row) - page * kPageTokens);
        fill_page(std::span(slots_ + at * kPageTokens, filled), kv_.heads.size, data_ + at * page_bytes_, scales_[at]);
      }
    });
  }

  void attend() const {
    const HeadShape heads = kv_.heads;
    const Index run = std::max(kMinHeadsPerTask, ceil_div(heads.query, ceil_div(pool_.threads(), count_)));
    for_each_run(heads.query, run, [&](Index row, Index first, Index max_count, int thread) {
      const KvPages pages{data_ + row * pages_ * page_bytes_, scales_ + row * pages_, page_bytes_, false};
      attend_one_token(workspace_, heads, pages, {identity_pages_.data(), num_keys(row) - 1, first_ + row},
                       std::min(max_count, heads.query - first), operation_.scale,
                       operation_.queries->from(0, first * heads.size),
                       operation_.output->from(0, first * heads.latent), thread);
    });
  }

  const SparseAttention& operation_;
  const Workspace& workspace_;
  const SparseKv& kv_;
  ThreadPool& pool_;
  const std::vector<SparseToken> tokens_;
  const Index max_length_, pages_, page_bytes_, chunk_rows_;
  std::vector<Index> identity_pages_;
  Index first_ = 0, count_ = 0;  // the current chunk's rows

  // Scratch for each row of the chunk.
  float* scores_;
  const std::byte** slots_;
  std::byte* data_;
  PageScales* scales_;
};

}  // namespace

void SparseRopeStore::check(const Workspace& workspace) const {
  const HeadShape heads = stored_heads(require_sparse(workspace, layer), norm.weight != nullptr);
  require(2 * (heads.size + kPadding) <= workspace.scratch.width(), "the index heads are too large");
  require_shape(workspace, *queries, RowKind::kTokens, heads.query * heads.size);
  require_shape(workspace, *key, RowKind::kTokens, heads.size);
  require_shape(workspace, *cos_sin, RowKind::kTokens, std::min(cos_sin->width(), heads.size - heads.latent) / 2 * 2);
  require_shape(workspace, *output, RowKind::kTokens, heads.query * heads.size);
  require_size(norm.weight, heads.latent);
}

void SparseRopeStore::run(const Workspace& workspace, const Step& step) const {
  const SparseKv& kv = *workspace.sparse;
  const bool latent = norm.weight != nullptr;
  const Index rows = step.rows(RowKind::kTokens);
  for_each_row(workspace, rows, task_size(workspace, rows, 2, kPageTokens), [&](Index row, int thread) {
    const SparseToken token = token_at(workspace, step, row);
    std::byte* slot = latent ? kv.slot_for_new_key(layer, token) : kv.index.at(layer, token.pages, token.position);
    RopeTask task{};
    task.input = queries->row(row), task.keys = key->row(row), task.queries = output->row(row);
    task.cos_sin = cos_sin->row(row), task.pairs = cos_sin->width() / 2;
    task.heads = stored_heads(kv, latent), task.key_norm = norm.view();
    task.scratch = workspace.scratch.row(thread);
    workspace.device->kernels.sparse_rope_store(task, slot);
    if (latent) kv.write_back(layer, token, slot);
  });
}

void SparseAttention::check(const Workspace& workspace) const {
  const SparseKv& kv = require_sparse(workspace, layer);
  require(scale > 0, "attention's scale must be positive");
  require_shape(workspace, *index_queries, output->row_kind(), kv.indexer.heads * kv.indexer.size);
  require_shape(workspace, *index_weights, output->row_kind(), kv.indexer.heads);
  require_shape(workspace, *queries, output->row_kind(), kv.heads.query * kv.heads.size);
  require_shape(workspace, *output, queries->row_kind(), kv.heads.query * kv.heads.latent);
}

void SparseAttention::run(const Workspace& workspace, const Step& step) const {
  const RowKind row_kind = output->row_kind();
  std::vector<SparseToken> tokens;
  for (Index row = 0; row < step.rows(row_kind); ++row) {
    tokens.push_back(token_at(workspace, step, row_kind == RowKind::kTokens ? row : step.token_of_logits_row(row)));
  }
  if (!tokens.empty()) SparseAttentionRunner(*this, workspace, std::move(tokens)).run();
}

}  // namespace headrace
