"""A decode worker's links: one to each replica of each prefill server that its requests have named."""

from collections import deque
from collections.abc import Sequence
from typing import Final

from headrace.core.messages import Bootstrap
from headrace.disaggregation.links import Transport
from headrace.disaggregation.peer_messages import Refuse

MAX_UNTOLD: Final = 4096

Address = tuple[str, int, int]  # host, port and replica


class Directory:
    """Replica `r` listens on its server's bootstrap port plus `r`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._links: dict[Address, int] = {}
        self._replicas: dict[tuple[str, int], int] = {}  # of the servers that have said
        self._unheard: dict[int, Address] = {}  # the links on which no message has come yet
        self._untold: deque[tuple[Address, Refuse]] = deque(maxlen=MAX_UNTOLD)

    def replicas(self, bootstrap: Bootstrap) -> int | None:
        """How many the room chooses among. None if the request names one."""
        return self._replicas.get((bootstrap.host, bootstrap.port), 1) if bootstrap.prefill_rank is None else None

    def learn(self, bootstrap: Bootstrap, replicas: int) -> None:
        self._replicas[bootstrap.host, bootstrap.port] = replicas

    def link_for(self, bootstrap: Bootstrap) -> int:
        replicas = self.replicas(bootstrap)
        rank = bootstrap.room % replicas if replicas else bootstrap.prefill_rank or 0
        key = bootstrap.host, bootstrap.port, rank
        if key not in self._links:
            self._links[key] = self._transport.connect(bootstrap.host, bootstrap.port + rank)
            self._unheard[self._links[key]] = key
        return self._links[key]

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
        for key in [key for key, each in self._links.items() if each == link]:
            del self._links[key]
            self._replicas.pop(key[:2], None)
            self._untold.extend((key, refusal) for refusal in refusals)
