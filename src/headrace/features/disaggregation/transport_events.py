"""The interface between the KV connectors and a transport, which owns all I/O: handshakes, heartbeats and copies.

A decode worker opens connections, and a prefill worker accepts them. A *transfer* is the sending of one request's KV
pages. A connection delivers messages and pages reliably, and in order within one transfer.

A transfer's pages are numbered from 0, through one cache group after another. Only those indexes go on the wire, so
neither worker can address the other's memory. Sliding-window cache groups come last, and send only the pages of the
prompt's last sliding window.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from headrace.core.kv_allocation import KvCopy
from headrace.features.disaggregation.peer_messages import PeerMessage


class Received(Struct, frozen=True):
    """A well-typed message has arrived. All pages that were sent before it have been written."""

    connection: int
    message: PeerMessage


class PagesSent(Struct, frozen=True):
    """A `send_pages` call has sent its last page. A call that is revoked first produces no event."""

    connection: int
    transfer: int
    first: int
    count: int
    seconds: float  # the time spent reading and sending the pages
    group: int = 0  # the index of the cache group


class ConnectionLost(Struct, frozen=True):
    """A connection's last event: it was refused, closed or silent, or the peer sent an undecodable frame."""

    connection: int
    cause: str  # a sentence for the client, which names the peer
    status: int = 500


TransportEvent = Received | PagesSent | ConnectionLost


class KvReceiver(KvCopy, Protocol):
    @property
    def received_pages(self) -> int:
        """The index after the most recently written page, or 0 before the first.

        A sender may restart from an earlier page. A page past this index would leave a gap, and is dropped.
        """


class Transport(Protocol):
    """Carries messages and KV pages. Connections are numbered, and a call for a lost one does nothing.

    Every method but `close` runs under the scheduler's lock, so none waits for a peer, raises or calls `wake`.
    Connection numbers are never reused.

    TCP is the only transport. NIXL is not offered: its RDMA writes cannot be tested without the hardware and would
    bypass the lock that keeps late writes out of reused pages, and its port takes no key.
    """

    @property
    def page_bytes(self) -> Sequence[int]:
        """The size of a page in each cache group."""

    def start(self, wake: Callable[[], None]) -> None:
        """Starts calling `wake` after each new event, with no lock held, because `wake` calls the transport."""

    def wake_after(self, seconds: float) -> None:
        """Calls `wake` after `seconds`, even with no event. Replaces any earlier timer."""

    def take_events(self) -> list[TransportEvent]: ...

    def connect(self, host: str, port: int) -> int:
        """Returns the number of a new connection, which queues messages until it is established."""

    def disconnect(self, connection: int) -> None:
        """Closes a connection that `connect` opened, without a `ConnectionLost` on this side."""

    def send(self, connection: int, message: PeerMessage) -> None: ...

    def send_pages(
        self, connection: int, transfer: int, first: int, pages: Sequence[int], tokens: int, group: int = 0
    ) -> KvCopy:
        """Queues `pages` of cache group `group` for sending, as the transfer's pages from index `first` on.

        The pages are read from the pool later, unless the returned copy is revoked first. They hold `tokens` tokens.
        The KV slots after those tokens may hold another request's KV, and are not sent.
        """

    def receive_pages(self, connection: int, transfer: int, *groups: Sequence[int]) -> KvReceiver:
        """Sets where the transfer's pages are written. Each of `groups` lists the destination pages of one cache group.

        Pages that arrive for a transfer with no receiver are dropped.
        """

    def close(self) -> None:
        """Closes every connection, so that the peers notice at once."""
