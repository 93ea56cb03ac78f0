"""Where a prefill worker keeps the half of a pair that came first, or word that it has already ended."""

from collections import OrderedDict
from typing import Final, NamedTuple

from headrace.core.messages import Aborted
from headrace.disaggregation.peer_messages import Ask
from headrace.scheduler.outbox import Clock

MAX_ROOMS: Final = 65536  # of each kind, because a peer can fill them
FAREWELL_SECONDS: Final = 60.0


class Peer(NamedTuple):
    link: int
    transfer: int


class Farewells:
    """Why one half of a pair ended, for the other half to find if it comes soon."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._reasons: OrderedDict[int, tuple[float, Aborted]] = OrderedDict()

    def leave(self, room: int, reason: Aborted) -> None:
        self.take(room)
        self._reasons[room] = (self._clock() + FAREWELL_SECONDS, reason)
        if len(self._reasons) > MAX_ROOMS:
            self._reasons.popitem(last=False)

    def take(self, room: int) -> Aborted | None:
        while self._reasons and next(iter(self._reasons.values()))[0] <= self._clock():
            self._reasons.popitem(last=False)
        return self._reasons.pop(room, (0.0, None))[1]


class EarlyAsks:
    """Those whose request has not reached this worker. Each stays until its decode worker or its link gives up."""

    def __init__(self) -> None:
        self._by_room: dict[int, tuple[Peer, Ask]] = {}
        self._rooms: dict[Peer, int] = {}

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._rooms

    def has(self, room: int) -> bool:
        return room in self._by_room

    @property
    def is_full(self) -> bool:
        return len(self._rooms) >= MAX_ROOMS

    def on(self, link: int) -> list[Peer]:
        return [peer for peer in self._rooms if peer.link == link]

    def add(self, peer: Peer, ask: Ask) -> None:
        self._by_room[ask.room], self._rooms[peer] = (peer, ask), ask.room

    def take(self, room: int) -> tuple[Peer, Ask]:
        peer, ask = self._by_room.pop(room)
        del self._rooms[peer]
        return peer, ask

    def withdraw(self, peer: Peer) -> int:
        """Returns its room."""
        return self.take(self._rooms[peer])[1].room
