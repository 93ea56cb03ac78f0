// The state slots of a recurrent cache group, and what a step does with them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/memory.h"

namespace headrace {

constexpr Index kNoState = -1;

enum class RecurrentKind { kShortConv, kGatedDeltaNet, kMamba2 };

// Mirrors `StateShape` in backends/ops.py.
struct StateShape {
  RecurrentKind kind;
  Index groups, heads, key_size, value_size, conv_kernel;

  Index heads_per_group() const { return heads / groups; }
  Index key_width() const { return groups * key_size; }
  Index value_width() const { return heads * value_size; }
  Index conv_channels() const { return 2 * key_width() + value_width(); }
  Index padded_key_size() const { return round_up(key_size, kStatePanel); }
  Index padded_value_size() const { return round_up(value_size, kStatePanel); }
  Index matrix_floats() const { return key_size * padded_value_size(); }
};

// Mirrors `RecurrentInputs` in backends/recurrent.py. Its contents are not yet validated.
struct RecurrentInputs {
  std::span<const std::int32_t> source_slots, target_slots, num_replayed, num_drafts;
  std::span<const std::int32_t> checkpoints;  // [checkpoints][sequence, offset, slot]
};

// One sequence of a step, validated. An *offset* counts the tokens since the source state, replayed ones first.
struct RecurrentSequence {
  struct Store {
    Index offset, slot;
  };

  Index source, target;  // state slots, or `kNoState`
  Index batch_slot;
  Index first_row;            // the step's row of the first token that is not replayed
  Index replayed;             // the number of replayed tokens
  Index first_draft, end;     // the offset at which the draft tokens begin, and that after the last token
  std::vector<Store> stores;  // the checkpoints in ascending order of offset, then the target

  Index row(Index offset) const { return first_row + offset - replayed; }
};

// The float32 state slots, laid out as [slot][group of heads][layer], and each batch slot's draft record.
//
// A group's state in one layer is the convolution windows of its query and its key, followed by the window and the
// matrix of each of its heads. A window is [conv_kernel - 1][padded size]. kernels/recurrent.h describes a matrix.
class StatePool {
 public:
  // `cache_group` is the index of the recurrent cache group.
  StatePool(Index cache_group, Index layers, StateShape shape, Index slots, Index batch_slots, Index max_drafts);

  Index cache_group() const { return cache_group_; }
  Index layers() const { return layers_; }
  const StateShape& shape() const { return shape_; }
  Index slots() const { return slots_; }

  float* data() const { return states_.as<float>(); }
  Index group_floats() const { return layers_ * layer_floats(); }

  // Returns the window of a group's query (`side` 0) or key (`side` 1).
  float* key_window(Index slot, Index layer, Index group, Index side) const {
    return data() + (slot * shape_.groups + group) * group_floats() + layer * layer_floats() +
           side * key_window_floats();
  }
  float* value_window(Index slot, Index layer, Index head) const {
    return key_window(slot, layer, head / shape_.heads_per_group(), 2) +
           head % shape_.heads_per_group() * head_floats();
  }
  float* matrix(Index slot, Index layer, Index head) const {
    return value_window(slot, layer, head) + value_window_floats();
  }

  // Returns a recorded draft token: the convolution's inputs, then the decay and the rate of each head's matrix.
  float* draft(Index batch_slot, Index layer, Index token) const {
    return drafts_.as<float>() + ((batch_slot * layers_ + layer) * max_drafts_ + token) * draft_floats();
  }

  // Checks every slot, count and offset, and that no two sequences could race. `query_start_loc` must be valid already.
  std::vector<RecurrentSequence> validate(const RecurrentInputs& inputs, std::span<const std::int32_t> query_start_loc,
                                          std::span<const std::int32_t> batch_slots) const;

 private:
  Index key_window_floats() const { return (shape_.conv_kernel - 1) * shape_.padded_key_size(); }
  Index value_window_floats() const { return (shape_.conv_kernel - 1) * shape_.padded_value_size(); }
  Index head_floats() const { return value_window_floats() + shape_.matrix_floats(); }
  Index layer_floats() const { return 2 * key_window_floats() + shape_.heads_per_group() * head_floats(); }
  Index draft_floats() const { return shape_.conv_channels() + (shape_.key_size ? 2 * shape_.heads : 0); }
  Index checked_bytes() const;

  Index cache_group_, layers_;
  StateShape shape_;
  Index slots_, batch_slots_, max_drafts_;
  Mapping states_, drafts_;
};

}  // namespace headrace
