"""A decode worker's connections: one to each replica of each prefill server that its requests have named."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Final

from headrace.core.messages import Bootstrap
from headrace.features.disaggregation.peer_messages import Refuse
from headrace.features.disaggregation.transport_events import Transport

# Clients choose the addresses, so the number of connections needs a bound.
MAX_CONNECTIONS: Final = 1024
MAX_UNSENT_REFUSALS: Final = 4096

Address = tuple[str, int, int]  # host, port and replica


class ConnectionPool:
    """Opens and closes connections on demand. Replica `r` listens on its server's bootstrap port plus `r`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._connections: dict[Address, int] = {}
        self._addresses: dict[int, Address] = {}
        self._holds: Counter[int] = Counter()  # the number of requests that need each connection
        self._idle: dict[int, None] = {}  # connections with no holds, least recently used first
        self._replicas: dict[tuple[str, int], int] = {}  # the replica counts that servers have reported
        self._unconfirmed: dict[int, Address] = {}  # connections that have received no message yet
        self._unsent_refusals: deque[tuple[Address, Refuse]] = deque(maxlen=MAX_UNSENT_REFUSALS)

    def replicas(self, bootstrap: Bootstrap) -> int | None:
        """Returns how many replicas the request's prefill server is assumed to have, or None if the request names one.

        A request goes to replica `room % replicas`. The count is taken to be 1 until the server reports another.
        """
        return self._replicas.get((bootstrap.host, bootstrap.port), 1) if bootstrap.prefill_rank is None else None

    def learn(self, bootstrap: Bootstrap, replicas: int) -> None:
        """Records the replica count that a prefill server has reported."""
        self._replicas[bootstrap.host, bootstrap.port] = replicas

    def connection_for(self, bootstrap: Bootstrap) -> int | None:
        """Returns the request's connection, opening it if needed, or None if all `MAX_CONNECTIONS` are in use."""
        replicas = self.replicas(bootstrap)
        rank = bootstrap.room % replicas if replicas else bootstrap.prefill_rank or 0
        key = bootstrap.host, bootstrap.port, rank
        if key not in self._connections:
            if len(self._connections) >= MAX_CONNECTIONS and not self._close_idle_connection():
                return None
            connection = self._connections[key] = self._transport.connect(bootstrap.host, bootstrap.port + rank)
            self._addresses[connection] = self._unconfirmed[connection] = key
            self._idle[connection] = None
        return self._connections[key]

    def hold(self, connection: int) -> None:
        """Keeps the connection open until a matching `release`."""
        self._holds[connection] += 1
        self._idle.pop(connection, None)

    def release(self, connection: int, holds: int = 1) -> None:
        # A connection that has been lost has no holds any more.
        if connection in self._holds:
            self._holds[connection] -= holds
            if not self._holds[connection]:
                del self._holds[connection]
                self._idle[connection] = None

    def on_message(self, connection: int) -> None:
        """Notes that a connection works. After its first message, sends the `Refuse`s that are queued for its address.

        They were queued when an earlier connection to that address was lost. A prefill server that was only frozen may
        still hold its copies of the requests that failed here, and each `Refuse` ends one of those copies.
        """
        if key := self._unconfirmed.pop(connection, None):
            for address, refusal in self._unsent_refusals:
                if address == key:
                    self._transport.send(connection, refusal)
            self._unsent_refusals = deque(
                (each for each in self._unsent_refusals if each[0] != key), maxlen=MAX_UNSENT_REFUSALS
            )

    def lost(self, connection: int, refusals: Sequence[Refuse]) -> None:
        """Forgets a connection and its server's replica count, so that the next request reconnects afresh.

        `refusals` are queued, and sent once a new connection to the same address works.
        """
        self._unconfirmed.pop(connection, None)
        self._holds.pop(connection, None)
        self._idle.pop(connection, None)
        if key := self._addresses.pop(connection, None):
            del self._connections[key]
            self._replicas.pop(key[:2], None)
            self._unsent_refusals.extend((key, refusal) for refusal in refusals)

    def _close_idle_connection(self) -> bool:
        if (connection := next(iter(self._idle), None)) is None:
            return False
        self._transport.disconnect(connection)
        self.lost(connection, ())
        return True
