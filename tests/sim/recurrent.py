"""A fake recurrent cache group, which follows the same `RecurrentInputs` as a real backend."""

import random

import numpy as np
from msgspec import structs

from headrace.backends.recurrent import NO_STATE
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.chat_markers import ChatMarkers
from headrace.runner.recurrent_inputs import recurrent_inputs

MARKERS = ChatMarkers(frozenset({1, 2}), {3: 4}, frozenset({2}))


def has_recurrent_state(seed):
    """No seed that the tests name for another purpose is among these."""
    return seed % 9 == 1 and seed > 50


def with_state_pool(config, slots):
    pool = PoolSpec(0, CacheKind.RECURRENT, state_slots=slots, max_draft_tokens=config.max_draft_tokens)
    limits = structs.replace(config.limits, pools=(*config.limits.pools, pool))
    return structs.replace(config, limits=limits, chat_markers=MARKERS)


def random_state_slots(seed, config):
    """Returns a pool size. The smallest just serves one request, and the largest never runs out."""
    batch_slots = config.limits.max_running_requests
    return random.Random(f"states {seed}").choice([2, 3, 5, batch_slots + 2, 2 * batch_slots + 4, 100])


class FakeStates:
    """The state after some tokens is the sum of their terms, which is also what the fake model reads from their KV.

    A state that is stale, belongs to another sequence, or has absorbed a token twice therefore differs from the KV.
    `rows` are the pool's slots as pages, whose first entry is the state.
    """

    def __init__(self, group, spec):
        self.group = group
        self._spec = spec
        self._draft_records = {}  # by batch slot

    def inputs(self, scheduled_reqs):
        inputs = recurrent_inputs(scheduled_reqs, self.group)
        inputs.check(np.array([len(each.tokens) + len(each.draft_tokens) for each in scheduled_reqs]), self._spec)
        return inputs

    def advance(self, rows, inputs, index, batch_slot, terms):
        """Runs one sequence of a step, and returns its state just before its own tokens."""
        source, replayed, drafts = inputs.source_slots[index], inputs.num_replayed[index], inputs.num_drafts[index]
        state = 0 if source == NO_STATE else rows[source][0]
        kept = self._draft_records.get(batch_slot, [])[:replayed] + terms[: len(terms) - drafts]
        if drafts:
            self._draft_records[batch_slot] = terms[-drafts:]
        for sequence, offset, slot in inputs.checkpoints:
            if sequence == index:
                rows[slot][0] = state + sum(kept[:offset])
        rows[inputs.target_slots[index]][0] = state + sum(kept)
        return state + sum(kept[:replayed])


def written_slots(inputs):
    return [*inputs.target_slots.tolist(), *inputs.checkpoints[:, 2].tolist()]
