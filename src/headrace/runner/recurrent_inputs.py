"""Builds a recurrent cache group's input to a step."""

from collections.abc import Sequence
from typing import Final

from headrace.backends.recurrent import NO_STATE, RecurrentInputs
from headrace.core.step import ScheduledRequest, StateUpdate

_ONLY_ADVANCE: Final = StateUpdate()


def recurrent_inputs(scheduled_reqs: Sequence[ScheduledRequest], group: int) -> RecurrentInputs:
    """Each request's state ends up in its live slot, which is the first entry of its page table for `group`."""
    sources, targets, num_replayed, num_drafts, checkpoints = [], [], [], [], []
    for index, scheduled_req in enumerate(scheduled_reqs):
        live, update = scheduled_req.page_tables[group][0], scheduled_req.state_update or _ONLY_ADVANCE
        source_position = scheduled_req.start - update.num_replayed
        if update.source is not None:
            sources.append(update.source)
        else:
            sources.append(live if source_position else NO_STATE)
        targets.append(live)
        num_replayed.append(update.num_replayed)
        num_drafts.append(len(scheduled_req.draft_tokens))
        checkpoints += [(index, position - source_position, slot) for position, slot in update.checkpoints]
    return RecurrentInputs.of(sources, targets, num_replayed, num_drafts, checkpoints)
