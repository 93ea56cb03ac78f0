#include "runtime/sparse.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "runtime/attention.h"

namespace headrace {
namespace {

constexpr Index kWaveBytes = 1 << 20;  // for each thread, so that gathered keys stay in its cache
constexpr Index kScoredInTask = 2048;
constexpr Index kLeastHeadsInTask = 16;  // each task turns every key into a value again

const SparseKv& require_sparse(const Workspace& space, Index layer) {
  require(space.sparse != nullptr, "this operation needs the KV of a model with an indexer");
  require_below(layer, space.sparse->latent.layers(), "layer");
  return *space.sparse;
}

SparseToken token_at(const Workspace& space, const Step& step, Index row) {
  const Query& token = step.token(row);
  if (!space.sparse->device.pages()) return {token.position, token.pages, nullptr, false};
  return {token.position, token.pages, step.token(row, 1).pages, step.is_buffered(row)};
}

Heads stored_heads(const SparseKv& kv, bool latent) {
  return latent ? kv.heads : Heads{kv.indexer.heads, 1, kv.indexer.size, 0};
}

// Fills `chosen` with the positions of the highest scores, rising. A tie goes to the earlier position.
void choose(std::span<const float> scores, std::span<Index> chosen) {
  std::vector<float> ranked(scores.begin(), scores.end());
  const auto last = ranked.begin() + std::ssize(chosen) - 1;
  std::ranges::nth_element(ranked, last, std::greater());
  const float floor = *last;
  Index ties = std::count(ranked.begin(), last + 1, floor);
  for (Index position = 0, count = 0; count < std::ssize(chosen); ++position) {
    if (scores[position] > floor || (scores[position] == floor && ties-- > 0)) chosen[count++] = position;
  }
}

void fill_page(std::span<const std::byte* const> slots, Index size, std::byte* numbers, PageUnits& units) {
  constexpr Index kPair = 2 * sizeof(std::int16_t);
  units = {};
  for (Index slot = 0; slot < std::ssize(slots); ++slot) {
    const auto [key_unit, value_unit] = *reinterpret_cast<const SlotUnits*>(slots[slot]);
    const std::byte* pairs = slots[slot] + sizeof(SlotUnits);
    units.keys[slot] = key_unit, units.values[slot] = value_unit;
    for (Index i = 0; i < size / 2; ++i)
      std::memcpy(numbers + (i * kPageTokens + slot) * kPair, pairs + i * kPair, kPair);
  }
}

// A few rows at a time go through the stages of `SparseAttention`, each of which all threads share.
class Waves {
 public:
  Waves(const SparseAttention& operation, const Workspace& space, std::vector<SparseToken> tokens)
      : operation_(operation),
        space_(space),
        kv_(*space.sparse),
        pool_(space.device->pool),
        tokens_(std::move(tokens)),
        longest_(std::ranges::max(tokens_, {}, &SparseToken::position).position + 1),
        pages_(ceil_div(std::min(longest_, kv_.indexer.chosen), kPageTokens)),
        page_bytes_(kPageTokens * kv_.heads.size * sizeof(std::int16_t)),
        height_(pool_.threads() * std::max<Index>(1, kWaveBytes / (pages_ * page_bytes_ + longest_ * sizeof(float)))),
        in_order_(pages_) {
    std::iota(in_order_.begin(), in_order_.end(), 0);
    const Index rows = std::min(height_, std::ssize(tokens_));
    scores_ = space.sparse_scratch.scores.reserve<float>(rows * longest_);
    slots_ = space.sparse_scratch.slots.reserve<const std::byte*>(rows * pages_ * kPageTokens);
    numbers_ = space.sparse_scratch.numbers.reserve<std::byte>(rows * pages_ * page_bytes_ + kSlack * sizeof(float));
    units_ = space.sparse_scratch.units.reserve<PageUnits>(rows * pages_);
  }

  void run() {
    for (first_ = 0; first_ < std::ssize(tokens_); first_ += height_) {
      count_ = std::min(height_, std::ssize(tokens_) - first_);
      score();
      pool_.run(count_, [&](Index row, int) { find(row); });
      gather();
      attend();
    }
  }

 private:
  Index length(Index row) const { return tokens_[first_ + row].position + 1; }
  Index keys(Index row) const { return std::min(length(row), kv_.indexer.chosen); }

  // Cuts each row's `items` into runs, and calls `body(row, first, length, thread)` for each.
  template <class Body>
  void for_each_run(Index items, Index run, const Body& body) const {
    const Index runs = ceil_div(items, run);
    pool_.run(count_ * runs, [&](Index task, int thread) { body(task / runs, task % runs * run, run, thread); });
  }

  void score() const {
    const auto [heads, size, chosen] = kv_.indexer;
    if (longest_ <= chosen) return;
    const Index scratch_size = padded_stride((size / 2 + 1) * round_up(heads, kIndexHeadMultiple) + size);
    float* scratch = space_.sparse_scratch.index.reserve<float>(pool_.threads() * scratch_size);
    for_each_run(longest_, kScoredInTask, [&](Index row, Index first, Index most, int thread) {
      if (length(row) <= std::max(chosen, first)) return;
      space_.device->kernels.score_index({
          .queries = operation_.index_queries->row(first_ + row),
          .weights = operation_.index_weights->row(first_ + row),
          .heads = heads,
          .size = size,
          .slots = kv_.index.start(operation_.layer),
          .slot_bytes = kv_.index.slot_bytes(),
          .page_stride = kv_.index.page_stride(),
          .pages = tokens_[first_ + row].pages,
          .first = first,
          .end = std::min(first + most, length(row)),
          .scores = scores_ + row * longest_,
          .scratch = scratch + thread * scratch_size,
      });
    });
  }

  void find(Index row) const {
    std::vector<Index> positions(keys(row));
    if (keys(row) < length(row)) {
      choose(std::span(scores_ + row * longest_, length(row)), positions);
    } else {
      std::iota(positions.begin(), positions.end(), 0);
    }
    kv_.find(operation_.layer, tokens_[first_ + row], positions, slots_ + row * pages_ * kPageTokens);
  }

  void gather() const {
    for_each_run(pages_, kKeyBlock / kPageTokens, [&](Index row, Index first, Index most, int) {
      for (Index page = first; page < first + most && page * kPageTokens < keys(row); ++page) {
        const Index at = row * pages_ + page, filled = std::min(kPageTokens, keys(row) - page * kPageTokens);
        fill_page(std::span(slots_ + at * kPageTokens, filled), kv_.heads.size, numbers_ + at * page_bytes_,
                  units_[at]);
      }
    });
  }

  void attend() const {
    const Heads heads = kv_.heads;
    const Index run = std::max(kLeastHeadsInTask, ceil_div(heads.query, ceil_div(pool_.threads(), count_)));
    for_each_run(heads.query, run, [&](Index row, Index first, Index most, int thread) {
      const KvPages pages{numbers_ + row * pages_ * page_bytes_, units_ + row * pages_, page_bytes_, false};
      attend_alone(space_, pages, {in_order_.data(), keys(row) - 1, first_ + row}, std::min(most, heads.query - first),
                   operation_.scale, operation_.queries->from(0, first * heads.size),
                   operation_.output->from(0, first * heads.latent), thread);
    });
  }

  const SparseAttention& operation_;
  const Workspace& space_;
  const SparseKv& kv_;
  ThreadPool& pool_;
  const std::vector<SparseToken> tokens_;
  const Index longest_, pages_, page_bytes_, height_;
  std::vector<Index> in_order_;
  Index first_ = 0, count_ = 0;  // the wave

  // For each row of the wave.
  float* scores_;
  const std::byte** slots_;
  std::byte* numbers_;
  PageUnits* units_;
};

}  // namespace

void SlotStore::check(const Workspace& space) const {
  const Heads heads = stored_heads(require_sparse(space, layer), norm.weight != nullptr);
  require(2 * (heads.size + kSlack) <= space.scratch.width(), "the index heads are too large");
  require_shape(space, *queries, Extent::kTokens, heads.query * heads.size);
  require_shape(space, *key, Extent::kTokens, heads.size);
  require_shape(space, *turns, Extent::kTokens, std::min(turns->width(), heads.size - heads.latent) / 2 * 2);
  require_shape(space, *output, Extent::kTokens, heads.query * heads.size);
  require_size(norm.weight, heads.latent);
}

void SlotStore::run(const Workspace& space, const Step& step) const {
  const SparseKv& kv = *space.sparse;
  const bool latent = norm.weight != nullptr;
  const Index rows = step.rows(Extent::kTokens);
  for_each_row(space, rows, task_size(space, rows, 2, kPageTokens), [&](Index row, int thread) {
    const SparseToken token = token_at(space, step, row);
    std::byte* slot = latent ? kv.place(layer, token) : kv.index.at(layer, token.pages, token.position);
    RopeTask task{};
    task.input = queries->row(row), task.keys = key->row(row), task.queries = output->row(row);
    task.turns = turns->row(row), task.pairs = turns->width() / 2;
    task.heads = stored_heads(kv, latent), task.key_norm = norm.view();
    task.scratch = space.scratch.row(thread);
    space.device->kernels.slot_store(task, slot);
    if (latent) kv.write_back(layer, token, slot);
  });
}

void SparseAttention::check(const Workspace& space) const {
  const SparseKv& kv = require_sparse(space, layer);
  require(scale > 0, "attention's scale must be positive");
  require_shape(space, *index_queries, output->extent(), kv.indexer.heads * kv.indexer.size);
  require_shape(space, *index_weights, output->extent(), kv.indexer.heads);
  require_shape(space, *queries, output->extent(), kv.heads.query * kv.heads.size);
  require_shape(space, *output, queries->extent(), kv.heads.query * kv.heads.latent);
}

void SparseAttention::run(const Workspace& space, const Step& step) const {
  const Extent extent = output->extent();
  std::vector<SparseToken> tokens;
  for (Index row = 0; row < step.rows(extent); ++row) {
    tokens.push_back(token_at(space, step, extent == Extent::kTokens ? row : step.readout_row(row)));
  }
  if (!tokens.empty()) Waves(*this, space, std::move(tokens)).run();
}

}  // namespace headrace
