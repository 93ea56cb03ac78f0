"""Indexes a prefill worker's queued requests by their claim on KV memory, so that no step scans the whole queue."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from heapq import merge
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from headrace.core.list_kind import ListKind
from headrace.scheduler.policies import QueueKey


class Claim(IntEnum):
    """How strong a request's claim on the prefill worker's KV memory is, from weakest to strongest."""

    # The request would be prefilled before the decode worker has allocated KV for it.
    OPTIMISTIC = auto()
    # The decode worker allocates only after the prefill, or the request has no peer.
    WANTED = auto()
    # The decode worker has allocated KV for the request.
    PULLED = auto()


class Group(NamedTuple):
    """The properties by which a `ClaimIndex` groups requests. This is unrelated to a cache group."""

    kind: ListKind  # the request list that holds the request
    claim: Claim
    has_retried: bool  # whether the request has ever been requeued to make room for another


class ClaimIndex:
    """Holds the serial numbers of queued requests, by `Group`.

    A group can be read in the order in which its requests joined their list, or in the scheduling policy's order.
    """

    def __init__(self) -> None:
        # For each group, a map from a request's serial to its place in the order of joining the request list.
        self._joined: defaultdict[Group, dict[int, int]] = defaultdict(dict)
        self._keys: dict[int, QueueKey] = {}
        self._sorted_keys: defaultdict[Group, list[QueueKey]] = defaultdict(list)

    def add(self, serial: int, group: Group, joined: int, key: QueueKey | None = None) -> None:
        """Adds a request to `group`.

        `joined` is a number that rises with each request that joins the request list, and is what `in_join_order` sorts
        by. `key` is what `in_queue_order` sorts by, and that method omits a request that has no key.
        """
        self._joined[group][serial] = joined
        if key:
            self._keys[serial] = key
            insort(self._sorted_keys[group], key)

    def discard(self, serial: int) -> None:
        for group, members in self._joined.items():
            if members.pop(serial, None) is not None:
                if key := self._keys.pop(serial, None):
                    keys = self._sorted_keys[group]
                    del keys[bisect_left(keys, key)]
                # An emptied dict keeps its capacity, which makes it slow to iterate.
                if not members:
                    del self._joined[group]
                return

    def count(self, kind: ListKind) -> int:
        return sum(len(self._joined[group]) for group in self.groups(kind))

    def groups(self, kind: ListKind) -> list[Group]:
        """Returns the non-empty groups of one request list."""
        return [group for group in self._joined if group.kind is kind]

    def in_join_order(self, groups: Iterable[Group]) -> list[int]:
        members = chain.from_iterable(self._joined[group].items() for group in groups)
        return [serial for serial, _ in sorted(members, key=itemgetter(1))]

    def in_queue_order(self, groups: Iterable[Group]) -> Iterator[int]:
        return (key.serial for key in merge(*(self._sorted_keys[group] for group in groups)))
