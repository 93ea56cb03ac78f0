"""Request ids: how a call's samples are named, which ids are in use, and aborts that arrive before their request."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Final
from uuid import uuid4

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.messages import AbortReq
from headrace.service.protocol.call import Call
from headrace.service.protocol.limits import MAX_CALL_ID_CHARS, MAX_ID_CHARS, check_limit
from headrace.service.protocol.parsing import one_each

RECENT_ID_SECONDS: Final = 30.0
MAX_RECENT_IDS: Final = 16_384
_MAX_RECENT_IDS_PER_CALL: Final = 4096  # so that one call cannot push out every other call's ids


class CallIds:
    """The ids of a call and of its samples, which are numbered in prompt-major order.

    The ids form a tree: the batch "a" has the prompts "a_0" and "a_1", and with `n` > 1 the prompt "a_0" has the
    samples "a_0_0" and "a_0_1". The ids above a sample are its parents. Aborting a parent aborts the sample.
    """

    def __init__(self, all_ids: list[str], roots: tuple[str, ...], num_prompts: int, n: int) -> None:
        # Every id that the call uses, in this order: the call's own, each prompt's and, if `n` > 1, each sample's. The
        # first id is at the top of the tree, so aborting it aborts every sample.
        self.all_ids = all_ids
        self.n = n
        self.num_samples = num_prompts * n
        self._roots = roots  # the parents that all samples share
        # The positions in `all_ids` at which the samples' ids and the prompts' ids begin. If `n` is 1, a prompt's id is
        # also its sample's id.
        self._first_sample = len(all_ids) - self.num_samples
        self._first_prompt = self._first_sample - (num_prompts if n > 1 else 0)
        # For each prompt, the parents of its samples. The list is empty if `n` is 1, where `_roots` are the only
        # parents.
        self._parents = [(*roots, rid) for rid in all_ids[self._first_prompt : self._first_sample]]

    def rid(self, index: int) -> str:
        return self.all_ids[self._first_sample + index]

    def parents(self, index: int) -> tuple[str, ...]:
        return self._parents[index // self.n] if self._parents else self._roots

    def matches_all(self, abort: AbortReq) -> bool:
        return abort.matches(self.all_ids[0], self._roots)

    def matching(self, abort: AbortReq) -> Iterator[int]:
        """Yields the index of each sample that `abort` matches, once and in order."""
        if self.matches_all(abort):
            yield from range(self.num_samples)
        elif abort.prefix and abort.rid:
            # A sample's id starts with its prompt's id, so a prefix that matches the prompt also matches the sample.
            rids = enumerate(self.all_ids[self._first_sample :])
            yield from (index for index, rid in rids if rid.startswith(abort.rid))
        elif abort.rid in self.all_ids:
            position = self.all_ids.index(abort.rid)
            if position >= self._first_sample:
                yield position - self._first_sample
            else:
                first = (position - self._first_prompt) * self.n
                yield from range(first, first + self.n)


def name_samples(call: Call, n: int) -> CallIds:
    """Returns the ids of a call that has `n` samples for each prompt. An id that the client left out is random."""
    for rid in call.rid if isinstance(call.rid, list) else [call.rid or ""]:
        check_limit("rid", len(rid), MAX_ID_CHARS, "characters")
        check_limit("rid", len(rid) * len(call.prompts) * n, MAX_CALL_ID_CHARS, "characters over all samples")
    if isinstance(call.rid, list):
        prompt_ids = [rid or uuid4().hex for rid in one_each("rid", call.rid, len(call.prompts))]
        # The client named each prompt but not the call, so add an internal parent id by which one abort can reach the
        # whole call. It starts with NUL, so that an abort by id prefix does not match it by accident.
        root_ids: tuple[str, ...] = (f"\0{uuid4().hex}",)
    elif call.batch:
        root_ids = (call.rid or uuid4().hex,)
        prompt_ids = [f"{root_ids[0]}_{call.first_index + index}" for index in range(len(call.prompts))]
    else:
        root_ids, prompt_ids = (call.secret_id,) if call.secret_id else (), [call.rid or uuid4().hex]
    sample_ids = (f"{parent}_{index}" for parent in prompt_ids for index in range(n)) if n > 1 else ()
    return CallIds([*root_ids, *prompt_ids, *sample_ids], root_ids, len(prompt_ids), n)


class _RecentIds:
    """A set of ids that is bounded by age and by size. Expiry is checked on look-up, so no timer is needed."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._expiry: OrderedDict[str, float] = OrderedDict()

    def __contains__(self, rid: str) -> bool:
        return rid in self._expiry and self._expiry[rid] > self._clock()

    def among(self, all_ids: list[str]) -> list[str]:
        return [name for name in filter(self._expiry.__contains__, all_ids) if name in self]

    def add(self, rid: str) -> None:
        self._expiry[rid] = self._clock() + RECENT_ID_SECONDS
        self._expiry.move_to_end(rid)
        if len(self._expiry) > MAX_RECENT_IDS:
            self._expiry.popitem(last=False)

    def remove(self, rid: str) -> None:
        del self._expiry[rid]


class IdRegistry:
    """Tracks the ids of live calls, so that no two calls share an id.

    A client's abort can arrive before the request that it is meant for. The registry remembers such an early abort for
    `RECENT_ID_SECONDS`, so that the request is aborted when it does arrive.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._live: set[str] = set()
        self._finished = _RecentIds(clock)
        self._aborted_early = _RecentIds(clock)

    def __contains__(self, name: str) -> bool:
        return name in self._live

    def claim(self, all_ids: list[str]) -> None:
        claimed = set(all_ids)
        if len(claimed) < len(all_ids) or not self._live.isdisjoint(claimed):
            name = next(name for name, count in Counter(all_ids).items() if count > 1 or name in self._live)
            raise InvalidRequestError(("Duplicate ", Field("rid"), f": {name!r} is already in use."))
        self._live |= claimed

    def release(self, all_ids: list[str]) -> None:
        self._live.difference_update(all_ids)
        for name in reversed(all_ids[:_MAX_RECENT_IDS_PER_CALL]):
            self._finished.add(name)

    def note_abort(self, rid: str) -> None:
        """Remembers an abort of an unknown id, because the abort may have overtaken its request.

        An abort of a request that is live or has just finished is not remembered. Otherwise it would also abort a retry
        that reuses the id.
        """
        if 0 < len(rid) <= 2 * MAX_ID_CHARS and rid not in self._live and rid not in self._finished:
            self._aborted_early.add(rid)

    def take_early_aborts(self, all_ids: list[str]) -> list[str]:
        """Returns the ids among `all_ids` that were aborted before their request arrived, and forgets those aborts."""
        aborted = self._aborted_early.among(all_ids)
        for name in aborted:
            self._aborted_early.remove(name)
        return aborted
