#include "runtime/state_pool.h"

#include <unordered_map>
#include <unordered_set>

namespace headrace {
namespace {

void check_sharing(const std::vector<RecurrentSequence>& sequences) {
  std::unordered_map<Index, const RecurrentSequence*> writers;
  std::unordered_set<Index> records;
  for (const RecurrentSequence& sequence : sequences) {
    for (const auto& store : sequence.stores) {
      require(writers.emplace(store.slot, &sequence).second, "a state slot is written twice");
    }
    if (sequence.replayed || sequence.first_draft < sequence.end) {
      require(records.insert(sequence.batch_slot).second, "two sequences use the same draft record");
    }
  }
  for (const RecurrentSequence& sequence : sequences) {
    const auto writer = writers.find(sequence.source);
    require(writer == writers.end() || writer->second == &sequence,
            "a state slot is read by one sequence and written by another");
  }
}

}  // namespace

StatePool::StatePool(Index cache_group, Index layers, StateShape shape, Index slots, Index batch_slots,
                     Index max_drafts)
    : cache_group_(cache_group),
      layers_(layers),
      shape_(shape),
      slots_(slots),
      batch_slots_(batch_slots),
      max_drafts_(max_drafts),
      states_(checked_bytes()),
      drafts_(batch_slots * layers * max_drafts * draft_floats() * sizeof(float)) {}

Index StatePool::checked_bytes() const {
  const auto [kind, groups, heads, key_size, value_size, conv_kernel] = shape_;
  require(layers_ >= 0 && slots_ >= 0 && batch_slots_ >= 0 && max_drafts_ >= 0, "a state pool's size is negative");
  require(groups > 0 && heads > 0 && heads % groups == 0, "a recurrent layer's groups must divide its heads");
  require(value_size > 0 && conv_kernel > 0 && (kind == RecurrentKind::kShortConv ? key_size == 0 : key_size > 0),
          "a recurrent layer's sizes are out of range");
  const double head_bound = (1.0 * key_size + conv_kernel + 2) * (2.0 * key_size + value_size + 3 * kStatePanel);
  require((layers_ + 1.0) * heads * head_bound * (slots_ + 1.0 * batch_slots_ * max_drafts_ + 1) < 0x1p50,
          "the state pool is too large");
  return slots_ * groups * group_floats() * sizeof(float);
}

std::vector<RecurrentSequence> StatePool::validate(const RecurrentInputs& inputs,
                                                   std::span<const std::int32_t> query_start_loc,
                                                   std::span<const std::int32_t> batch_slots) const {
  for (const auto column : {inputs.source_slots, inputs.target_slots, inputs.num_replayed, inputs.num_drafts}) {
    require(column.size() == batch_slots.size(), "the recurrent inputs need one entry for each sequence");
  }
  require(inputs.checkpoints.size() % 3 == 0, "a checkpoint needs a sequence, an offset and a slot");
  std::vector<RecurrentSequence> sequences(batch_slots.size());
  auto checkpoints = inputs.checkpoints;
  for (Index index = 0; index < std::ssize(sequences); ++index) {
    const Index tokens = query_start_loc[index + 1] - query_start_loc[index];
    const Index replayed = inputs.num_replayed[index], drafts = inputs.num_drafts[index];
    require_below(replayed, max_drafts_ + 1, "the number of replayed draft tokens");
    require_below(drafts, max_drafts_ + 1, "the number of draft tokens");
    require(drafts <= tokens, "a sequence has more draft tokens than tokens");
    if (replayed || drafts) require_below(batch_slots[index], batch_slots_, "batch slot");
    RecurrentSequence& sequence = sequences[index] = {.source = inputs.source_slots[index],
                                                      .target = inputs.target_slots[index],
                                                      .batch_slot = batch_slots[index],
                                                      .first_row = query_start_loc[index],
                                                      .replayed = replayed,
                                                      .first_draft = replayed + tokens - drafts,
                                                      .end = replayed + tokens,
                                                      .stores = {}};
    for (; !checkpoints.empty() && checkpoints[0] == index; checkpoints = checkpoints.subspan(3)) {
      require_below(checkpoints[1], sequence.first_draft + 1, "checkpoint offset");
      require(sequence.stores.empty() || sequence.stores.back().offset <= checkpoints[1],
              "the checkpoints are out of order");
      sequence.stores.push_back({checkpoints[1], checkpoints[2]});
    }
    if (sequence.target != kNoState) sequence.stores.push_back({sequence.first_draft, sequence.target});
    if (sequence.source != kNoState) require_below(sequence.source, slots_, "state slot");
    for (const auto& store : sequence.stores) require_below(store.slot, slots_, "state slot");
  }
  require(checkpoints.empty(), "a checkpoint is out of order, or belongs to no sequence");
  check_sharing(sequences);
  return sequences;
}

}  // namespace headrace
