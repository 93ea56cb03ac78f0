"""Request ids: how a call's samples are named, which names are taken, and aborts that came too early."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Final
from uuid import uuid4

from headrace.core.errors import InvalidRequestError
from headrace.service.protocol.call import Call
from headrace.service.protocol.limits import MAX_CALL_ID_CHARS, MAX_ID_CHARS, check_limit
from headrace.service.protocol.parsing import one_each

REMEMBER_SECONDS: Final = 30.0
REMEMBER_IDS: Final = 16_384
_REMEMBER_OF_A_CALL: Final = 4096  # so that one call cannot push out every other


def name_samples(call: Call, n: int) -> tuple[list[str], list[tuple[str, tuple[str, ...]]]]:
    """Return every id of the call, led by one that covers it all, and each sample's id with its parents."""
    for rid in call.rid if isinstance(call.rid, list) else [call.rid or ""]:
        check_limit("rid", len(rid), MAX_ID_CHARS, "characters")
        check_limit("rid", len(rid) * len(call.prompts) * n, MAX_CALL_ID_CHARS, "characters over all samples")
    if isinstance(call.rid, list):
        prompt_ids = [rid or uuid4().hex for rid in one_each("rid", call.rid, len(call.prompts))]
        # One abort can then withdraw the whole call. No caller's prefix begins like this.
        above: tuple[str, ...] = (f"\0{uuid4().hex}",)
    elif call.batch:
        above = (call.rid or uuid4().hex,)
        prompt_ids = [f"{above[0]}_{call.first_index + index}" for index in range(len(call.prompts))]
    else:
        above, prompt_ids = (call.secret_id,) if call.secret_id else (), [call.rid or uuid4().hex]
    if n == 1:
        return [*above, *prompt_ids], [(rid, above) for rid in prompt_ids]
    families = [(*above, parent) for parent in prompt_ids]
    samples = [(rid, parents) for parents in families for rid in _children(parents[-1], n)]
    return [*above, *prompt_ids, *(rid for rid, _ in samples)], samples


def _children(parent: str, count: int) -> Iterator[str]:
    return (f"{parent}_{index}" for index in range(count))


class _RecentIds:
    """A set that forgets by age and by size, and needs no timer."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._expiry: OrderedDict[str, float] = OrderedDict()

    def __contains__(self, rid: str) -> bool:
        return rid in self._expiry and self._expiry[rid] > self._clock()

    def among(self, names: list[str]) -> list[str]:
        return [name for name in filter(self._expiry.__contains__, names) if name in self]

    def add(self, rid: str) -> None:
        self._expiry[rid] = self._clock() + REMEMBER_SECONDS
        self._expiry.move_to_end(rid)
        if len(self._expiry) > REMEMBER_IDS:
            self._expiry.popitem(last=False)

    def remove(self, rid: str) -> None:
        del self._expiry[rid]


class IdRegistry:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._live: set[str] = set()
        self._finished = _RecentIds(clock)
        self._aborted_early = _RecentIds(clock)

    def __contains__(self, name: str) -> bool:
        return name in self._live

    def claim(self, names: list[str]) -> None:
        claimed = set(names)
        if len(claimed) < len(names) or not self._live.isdisjoint(claimed):
            name = next(name for name, count in Counter(names).items() if count > 1 or name in self._live)
            raise InvalidRequestError(f"Duplicate `rid`: {name!r} is already in use.", "rid")
        self._live |= claimed

    def release(self, names: list[str]) -> None:
        self._live.difference_update(names)
        for name in reversed(names[:_REMEMBER_OF_A_CALL]):
            self._finished.add(name)

    def note_abort(self, rid: str) -> None:
        """An abort can overtake its request. One that merely trails a finished request must not hit its retry."""
        if 0 < len(rid) <= 2 * MAX_ID_CHARS and rid not in self._live and rid not in self._finished:
            self._aborted_early.add(rid)

    def take_early_aborts(self, names: list[str]) -> list[str]:
        aborted = self._aborted_early.among(names)
        for name in aborted:
            self._aborted_early.remove(name)
        return aborted
