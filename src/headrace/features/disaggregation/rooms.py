"""A prefill worker's state for bootstrap rooms in which only one of the two requests has arrived.

A bootstrap room is the number that pairs a request on this worker with its peer request on a decode worker. The decode
worker reports the arrival of its request with an `Ask`.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Final, Generic, NamedTuple, TypeVar

from headrace.core.messages import Aborted
from headrace.features.disaggregation.peer_messages import MAX_CAUSE_LENGTH, Ask
from headrace.scheduler.outbox import Clock

K = TypeVar("K")

# Peers and clients can fill each of these tables, so each has a bound.
MAX_EARLY_ASKS: Final = 1 << 16
MAX_NOTICED_ROOMS: Final = 1 << 18
MAX_TOMBSTONES: Final = 1 << 13

TOMBSTONE_SECONDS: Final = 60.0
PAIRING_TIMEOUT_SECONDS: Final = 20.0  # how long a request waits with no news of its peer


class TransferKey(NamedTuple):
    """Identifies a transfer or a notice, by its connection and the number that the decode worker gave it."""

    connection: int
    number: int


class Tombstones:
    """Remembers briefly why a room's request ended, so that a peer request that arrives later ends the same way."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._reasons: OrderedDict[int, tuple[float, Aborted]] = OrderedDict()

    def add(self, room: int, reason: Aborted) -> None:
        # `take` drops the expired entries. It also removes any old entry for this room, so that the new entry goes to
        # the end and the dict stays in order of expiry.
        self.take(room)
        brief = Aborted(reason.message[:MAX_CAUSE_LENGTH], reason.status)
        self._reasons[room] = (self._clock() + TOMBSTONE_SECONDS, brief)
        if len(self._reasons) > MAX_TOMBSTONES:
            self._reasons.popitem(last=False)

    def take(self, room: int) -> Aborted | None:
        """Removes and returns the room's reason, if it has one. Also drops the entries that have expired."""
        while self._reasons and next(iter(self._reasons.values()))[0] <= self._clock():
            self._reasons.popitem(last=False)
        _, reason = self._reasons.pop(room, (0.0, None))
        return reason


class EarlyAsks:
    """Holds each `Ask` whose peer request has not yet reached this worker."""

    def __init__(self) -> None:
        self._by_room: dict[int, tuple[TransferKey, Ask]] = {}
        self._rooms: dict[TransferKey, int] = {}

    def has_transfer(self, key: TransferKey) -> bool:
        return key in self._rooms

    def has_room(self, room: int) -> bool:
        return room in self._by_room

    @property
    def is_full(self) -> bool:
        return len(self._rooms) >= MAX_EARLY_ASKS

    def keys_for_connection(self, connection: int) -> list[TransferKey]:
        return [key for key in self._rooms if key.connection == connection]

    def add(self, key: TransferKey, ask: Ask) -> None:
        self._by_room[ask.room] = (key, ask)
        self._rooms[key] = ask.room

    def take(self, room: int) -> tuple[TransferKey, Ask]:
        key, ask = self._by_room.pop(room)
        del self._rooms[key]
        return key, ask

    def withdraw(self, key: TransferKey) -> int:
        """Removes the transfer's `Ask`, and returns its bootstrap room."""
        return self.take(self._rooms[key])[1].room


class AnnouncedRooms(Generic[K]):
    """Bootstrap rooms whose request a worker is still preparing, and has not yet given to its scheduler.

    Rooms are added and removed in groups. A group is either one `ExpectReq` on this worker, keyed by its number, or one
    `Notice` from a decode worker, keyed by a `TransferKey`.
    """

    def __init__(self) -> None:
        self.size = 0  # the sum of the groups' lengths
        self._groups: dict[K, list[int]] = {}
        self._counts: Counter[int] = Counter()

    def __contains__(self, room: int) -> bool:
        return room in self._counts

    def group_keys(self) -> list[K]:
        return list(self._groups)

    def add(self, key: K, rooms: list[int]) -> None:
        if rooms and key not in self._groups:
            self._groups[key] = rooms
            self._counts.update(rooms)
            self.size += len(rooms)

    def remove(self, key: K) -> list[int]:
        """Removes a group, and returns the rooms that are now in no group."""
        rooms = self._groups.pop(key, [])
        self.size -= len(rooms)
        self._counts.subtract(rooms)
        freed = [room for room in dict.fromkeys(rooms) if not self._counts[room]]
        for room in freed:
            del self._counts[room]
        return freed


class PairingDeadlines:
    """The pairing deadline of each bootstrap room that has only one of its two requests."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._due: OrderedDict[int, float] = OrderedDict()  # each room's deadline, the earliest first

    def __contains__(self, room: int) -> bool:
        return room in self._due

    def __len__(self) -> int:
        return len(self._due)

    @property
    def seconds_left(self) -> float:
        """The time until the earliest deadline."""
        return next(iter(self._due.values())) - self._clock()

    def start(self, room: int) -> None:
        self.stop(room)
        self._due[room] = self._clock() + PAIRING_TIMEOUT_SECONDS

    def stop(self, room: int) -> None:
        self._due.pop(room, None)

    def take_overdue(self) -> Iterator[int]:
        """Removes and yields each room whose deadline has passed."""
        while self._due and self.seconds_left <= 0:
            yield self._due.popitem(last=False)[0]
