"""One connection to a peer, after its handshake."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final, NoReturn

import msgspec

from headrace.core.kv_store import KvLayout, KvStores
from headrace.features.disaggregation.peer_messages import PeerMessage
from headrace.features.disaggregation.transport.copies import PageReceiver, PageSender
from headrace.features.disaggregation.transport.wire import WRONG_PROTOCOL, Kind, PeerError, Wire
from headrace.features.disaggregation.transport_events import PagesSent, Received, TransportEvent

# The size limit of a frame of KV pages, although a frame always holds at least one page. Frames are kept small because
# a message cannot be sent until the current frame has been.
FRAME_BYTES: Final = 1 << 20
MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_UNSENT_MESSAGES: Final = 1 << 16
HEARTBEAT_SECONDS: Final = 2.0
MISSED_HEARTBEATS: Final = 5

_DECODER: Final = msgspec.msgpack.Decoder(PeerMessage)


class PeerConnection:
    """Runs three tasks on one socket: one receives, one sends, and one checks that the other worker is alive.

    A transfer is the sending of one request's KV pages. Each transfer has its own queue, so that its pages and messages
    leave in order, and the transfers take turns to send one frame each. A message whose transfer has no pages queued is
    sent ahead of all pages. Other threads touch only `receivers`.
    """

    def __init__(
        self,
        number: int,
        pools: KvStores,
        layouts: Sequence[KvLayout],
        emit: Callable[[TransportEvent], Awaitable[None]],
    ) -> None:
        self.number: Final = number
        self.receivers: dict[int, PageReceiver] = {}
        self._pools = pools
        self._layouts = layouts
        self._cache_group_by_kind = {
            Kind.PAGES + group: group for group, layout in enumerate(layouts) if layout.page_bytes
        }
        self._emit = emit
        self._messages: deque[PeerMessage] = deque()  # the messages that can be sent at once
        # The queue of each transfer that has pages to send. A queue always starts with a `PageSender`.
        self._transfer_queues: dict[int, deque[PageSender | PeerMessage]] = {}
        self._queued = asyncio.Event()
        self._is_closing = False

    def queue_message(self, message: PeerMessage) -> None:
        # A message must not overtake the pages of its transfer, so it joins that transfer's queue if there is one.
        self._transfer_queues.get(getattr(message, "transfer", -1), self._messages).append(message)
        self._queued.set()

    def queue_pages(self, transfer: int, sender: PageSender) -> None:
        self._transfer_queues.setdefault(transfer, deque()).append(sender)
        self._queued.set()

    def end(self) -> None:
        """Shuts down the sending side once the queues are empty. The peer then closes the connection."""
        self._is_closing = True
        self._queued.set()

    async def run(self, wire: Wire) -> None:
        """Runs the connection until it fails or closes, either of which raises."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in self._receive, self._send, self._watch:
                    tasks.create_task(work(wire))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _receive(self, wire: Wire) -> NoReturn:
        while True:
            kind, size, transfer, first = await wire.read_header()
            if (group := self._cache_group_by_kind.get(kind)) is not None:
                layout = self._layouts[group]
                count, rest = divmod(size, layout.page_bytes)
                if rest or count > _frame_pages(layout):
                    raise PeerError(WRONG_PROTOCOL)
                data = (await wire.read(size)).reshape(count, layout.heads, layout.head_bytes)
                if receiver := self.receivers.get(transfer):
                    receiver.put(self._pools, group, first, data)
            elif kind == Kind.MESSAGE and size <= MAX_MESSAGE_BYTES:
                await self._emit(Received(self.number, _decode((await wire.read(size)).data)))
            elif kind != Kind.HEARTBEAT or size:
                raise PeerError(WRONG_PROTOCOL)
            # Yield to the event loop, or a socket that is always readable would starve the other connections.
            await asyncio.sleep(0)

    async def _send(self, wire: Wire) -> None:
        while True:
            if self._messages:
                await wire.send(Kind.MESSAGE, msgspec.msgpack.encode(self._messages.popleft()))
            elif self._transfer_queues:
                await self._send_next_frame(wire, next(iter(self._transfer_queues)))
            elif self._is_closing:
                return wire.end()
            else:
                self._queued.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._queued.wait()
                    continue
                await wire.send(Kind.HEARTBEAT)
            await asyncio.sleep(0)

    async def _send_next_frame(self, wire: Wire, transfer: int) -> None:
        """Sends one frame of the transfer's pages. Messages that were waiting only for those pages become sendable."""
        queue = self._transfer_queues[transfer]
        sender = queue[0]
        assert isinstance(sender, PageSender)
        started, group, first = time.perf_counter(), sender.group, sender.first + sender.taken
        if (data := sender.take(self._pools, _frame_pages(self._layouts[group]))) is not None:
            await wire.send_pages(transfer, group, first, data)
            sender.seconds += time.perf_counter() - started
        if sender.done and not sender.revoked:
            sent = PagesSent(self.number, transfer, sender.first, sender.taken, sender.seconds, group)
            await self._emit(sent)
        if sender.done or sender.revoked:
            queue.popleft()
        while queue and not isinstance(message := queue[0], PageSender):
            self._messages.append(message)
            queue.popleft()
        # Reinserting the queue moves it to the back, so that the next transfer gets its turn.
        del self._transfer_queues[transfer]
        if queue:
            self._transfer_queues[transfer] = queue

    async def _watch(self, wire: Wire) -> NoReturn:
        """Fails a connection that has stopped receiving or sending.

        This counts heartbeat intervals instead of seconds, so that a stall of this process is not blamed on the peer.
        """
        receive_stalls = send_stalls = 0
        while True:
            bytes_read, frames_sent = wire.bytes_read, wire.frames_sent
            await asyncio.sleep(HEARTBEAT_SECONDS)
            receive_stalls = receive_stalls + 1 if wire.bytes_read == bytes_read else 0
            send_stalls = send_stalls + 1 if wire.frames_sent == frames_sent else 0
            if max(receive_stalls, send_stalls) == MISSED_HEARTBEATS:
                raise timeout_error()
            if len(self._messages) > MAX_UNSENT_MESSAGES:
                raise PeerError("does not keep up with its messages")


def peer_timeout() -> asyncio.Timeout:
    return asyncio.timeout(HEARTBEAT_SECONDS * MISSED_HEARTBEATS)


def timeout_error() -> PeerError:
    return PeerError(f"has not answered for {HEARTBEAT_SECONDS * MISSED_HEARTBEATS:g} s")


def _frame_pages(layout: KvLayout) -> int:
    return max(1, FRAME_BYTES // layout.page_bytes)


def _decode(data: memoryview) -> PeerMessage:
    try:
        message: PeerMessage = _DECODER.decode(data)
    except (ValueError, RecursionError):
        raise PeerError(WRONG_PROTOCOL) from None
    return message
