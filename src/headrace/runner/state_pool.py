"""Gives a recurrent group's pool of state slots its part of the budget of bytes that all pools share."""

from typing import Final

from msgspec import Struct

from headrace.config.model_args import ModelArgs
from headrace.runner.pool_sizes import GroupCost

# With memory to spare, the pool has this many slots for each running request, and at least `_AMPLE_SLOTS`. That is room
# for a live state and the checkpoints of a long sequence.
_SLOTS_PER_REQUEST: Final = 16
_AMPLE_SLOTS: Final = 256
_SLOTS_FOR_A_FEW_CHATS: Final = 32


class StatePool(Struct, frozen=True):
    slots: int
    max_running_requests: int
    nbytes: int  # the slots, and each running request's record of its draft tokens


def unconstrained_slots(cost: GroupCost, running: int, max_pages: int) -> int:
    """Returns the pool's size with unlimited memory. Each checkpoint needs a cached KV page to end at."""
    return cost.fixed_slots or min(max(_SLOTS_PER_REQUEST * running, _AMPLE_SLOTS), running + max_pages)


def size_state_pool(
    args: ModelArgs, cost: GroupCost, max_slots: int, running: int, free: int, max_kv_bytes: int, is_frugal: bool
) -> StatePool:
    """Returns the pool for `free` bytes, of which the KV pools could use `max_kv_bytes`. The result may not fit.

    States get half of the memory, and whatever KV cannot use. `--max-total-tokens` fixes the KV pools' part instead,
    and `--max-running-requests` gives a minimum. A frugal server leaves most memory to other programs, so there the
    states get an eighth, or up to a quarter if a few chats need that much.
    """
    draft_record = cost.max_draft_tokens * cost.bytes_per_draft_token
    if cost.fixed_slots:
        return StatePool(max_slots, running, max_slots * cost.bytes_per_slot + running * draft_record)
    share = free - max_kv_bytes if args.max_total_tokens else max(free - max_kv_bytes, free // 2)
    if is_frugal:
        share = min(share, max(free // 8, min(_SLOTS_FOR_A_FEW_CHATS * cost.bytes_per_slot, free // 4)))
    # The last request to be admitted needs a slot of its own beside the checkpoint that it starts from.
    slots = max(min(share // (cost.bytes_per_slot + draft_record), max_slots), (args.max_running_requests or 1) + 1)
    if not args.max_running_requests and slots < max_slots:
        running = min(running, 2 * slots // 3)  # A third of the slots is always left to checkpoints.
    return StatePool(slots, running, slots * cost.bytes_per_slot + running * draft_record)
