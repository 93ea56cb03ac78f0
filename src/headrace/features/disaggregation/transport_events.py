"""The boundary between scheduling and a transport, which owns all I/O: handshakes, keys, heartbeats and copies.

A decode worker opens links, and a prefill worker accepts them. A link carries messages and pages, reliably, and
within one transfer in the order of the calls. Pages are named by their index in the transfer, so neither side can name
the other's memory. Those of the layers with a window come last, and only a prompt's last window travels.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from headrace.core.kv_allocation import KvCopy
from headrace.features.disaggregation.peer_messages import PeerMessage


class Received(Struct, frozen=True):
    """Decoded as a `PeerMessage`, so its types are right. Pages that were sent before it have landed."""

    link: int
    message: PeerMessage


class PagesSent(Struct, frozen=True):
    """One `send_pages` has read its last page. One that is revoked first gives no event."""

    link: int
    transfer: int
    first: int
    count: int
    seconds: float  # spent reading and sending them
    group: int = 0  # of layers


class LinkLost(Struct, frozen=True):
    """A link's last event: it was refused, cut or silent, or the peer sent what cannot be decoded."""

    link: int
    cause: str  # a sentence for the client, which names the peer
    status: int = 500


LinkEvent = Received | PagesSent | LinkLost


class Landing(KvCopy, Protocol):
    @property
    def landed(self) -> int:
        """The index after the page that was written last; 0 until one is.

        A sender may start again from an earlier page. A page past this index would leave a gap, and is dropped.
        """


class Transport(Protocol):
    """All but `close` are called under the scheduler's lock: they wait for no peer, and neither raise nor `wake`.

    Link numbers are never reused, and a call for a link that is lost does nothing.
    """

    @property
    def page_bytes(self) -> Sequence[int]:
        """By layer group."""

    def start(self, wake: Callable[[], None]) -> None:
        """Call `wake` after each new event, from a thread that holds no lock: it calls back into the transport."""

    def wake_after(self, seconds: float) -> None:
        """Call `wake` then, even with no event. This replaces the time that was asked for before."""

    def take_events(self) -> list[LinkEvent]: ...

    def connect(self, host: str, port: int) -> int:
        """A new link, which queues what is sent until it is up."""

    def disconnect(self, link: int) -> None:
        """Close a link that `connect` made. It gives no `LinkLost` here."""

    def send(self, link: int, message: PeerMessage) -> None: ...

    def send_pages(
        self, link: int, transfer: int, first: int, pages: Sequence[int], tokens: int, group: int = 0
    ) -> KvCopy:
        """Read these pages of the group's pool later, and send them as the transfer's pages from index `first` on.

        They hold `tokens` tokens. The slots past those may be another request's, and stay here.
        """

    def receive_pages(self, link: int, transfer: int, *groups: Sequence[int]) -> Landing:
        """Write the transfer's pages to these of each pool. Pages with no landing are dropped."""

    def close(self) -> None:
        """End every link, so that the peers learn of it at once."""
