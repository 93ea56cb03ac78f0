"""A decode worker's links: one to each replica of each prefill server that its requests have named."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Final

from headrace.core.messages import Bootstrap
from headrace.features.disaggregation.peer_messages import Refuse
from headrace.features.disaggregation.transport_events import Transport

MAX_LINKS: Final = 1024  # clients choose the addresses
MAX_UNTOLD: Final = 4096

Address = tuple[str, int, int]  # host, port and replica


class Directory:
    """Replica `r` listens on its server's bootstrap port plus `r`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._links: dict[Address, int] = {}
        self._addresses: dict[int, Address] = {}
        self._holds: Counter[int] = Counter()  # by link, of the requests that need it
        self._idle: dict[int, None] = {}  # the other links, least recently used first
        self._replicas: dict[tuple[str, int], int] = {}  # of the servers that have said
        self._unheard: dict[int, Address] = {}  # the links on which no message has come yet
        self._untold: deque[tuple[Address, Refuse]] = deque(maxlen=MAX_UNTOLD)

    def replicas(self, bootstrap: Bootstrap) -> int | None:
        """How many the room chooses among. None if the request names one."""
        return self._replicas.get((bootstrap.host, bootstrap.port), 1) if bootstrap.prefill_rank is None else None

    def learn(self, bootstrap: Bootstrap, replicas: int) -> None:
        self._replicas[bootstrap.host, bootstrap.port] = replicas

    def link_for(self, bootstrap: Bootstrap) -> int | None:
        """None if that would be one link too many, and all the others are in use."""
        replicas = self.replicas(bootstrap)
        rank = bootstrap.room % replicas if replicas else bootstrap.prefill_rank or 0
        key = bootstrap.host, bootstrap.port, rank
        if key not in self._links:
            if len(self._links) >= MAX_LINKS and not self._close_an_idle_link():
                return None
            link = self._links[key] = self._transport.connect(bootstrap.host, bootstrap.port + rank)
            self._addresses[link] = self._unheard[link] = key
            self._idle[link] = None
        return self._links[key]

    def hold(self, link: int) -> None:
        """Keep the link open until a `release`."""
        self._holds[link] += 1
        self._idle.pop(link, None)

    def release(self, link: int, holds: int = 1) -> None:
        if link in self._holds:  # or it is lost
            self._holds[link] -= holds
            if not self._holds[link]:
                del self._holds[link]
                self._idle[link] = None

    def heard(self, link: int) -> None:
        """A server that was only frozen may hold twins of the requests that failed meanwhile, and is told of those."""
        if key := self._unheard.pop(link, None):
            for address, refusal in self._untold:
                if address == key:
                    self._transport.send(link, refusal)
            self._untold = deque((each for each in self._untold if each[0] != key), maxlen=MAX_UNTOLD)

    def lost(self, link: int, refusals: Sequence[Refuse]) -> None:
        """The next request connects anew, and finds the server as it is then."""
        self._unheard.pop(link, None)
        self._holds.pop(link, None)
        self._idle.pop(link, None)
        if key := self._addresses.pop(link, None):
            del self._links[key]
            self._replicas.pop(key[:2], None)
            self._untold.extend((key, refusal) for refusal in refusals)

    def _close_an_idle_link(self) -> bool:
        if (link := next(iter(self._idle), None)) is None:
            return False
        self._transport.disconnect(link)
        self.lost(link, ())
        return True
