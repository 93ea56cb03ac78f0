"""One connection to a peer, after its handshake."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final, NoReturn

import msgspec

from headrace.core.kv_store import KvLayout, Pools
from headrace.features.disaggregation.peer_messages import PeerMessage
from headrace.features.disaggregation.transport.copies import Arrival, Departure
from headrace.features.disaggregation.transport.wire import FOREIGN, PAGE_KINDS, Kind, LinkError, Wire
from headrace.features.disaggregation.transport_events import LinkEvent, PagesSent, Received

FRAME_BYTES: Final = 1 << 20  # of pages, or one page if that is larger; the most that a message waits behind
MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_UNSENT_MESSAGES: Final = 1 << 16
BEAT_SECONDS: Final = 2.0
MISSED_BEATS: Final = 5

_DECODER: Final = msgspec.msgpack.Decoder(PeerMessage)


class PeerConnection:
    """Each transfer keeps its own order, and transfers take turns. Only `arrivals` is shared with other threads."""

    def __init__(
        self, number: int, pools: Pools, layouts: Sequence[KvLayout], emit: Callable[[LinkEvent], Awaitable[None]]
    ) -> None:
        self.number: Final = number
        self.arrivals: dict[int, Arrival] = {}
        self._pools = pools
        self._layouts = layouts
        self._groups = {PAGE_KINDS[group].value: group for group, layout in enumerate(layouts) if layout.page_bytes}
        self._emit = emit
        self._messages: deque[PeerMessage] = deque()  # that wait for nothing
        self._turns: dict[int, deque[Departure | PeerMessage]] = {}  # by transfer; each begins with pages
        self._queued = asyncio.Event()
        self._ending = False

    def queue_message(self, message: PeerMessage) -> None:
        self._turns.get(getattr(message, "transfer", -1), self._messages).append(message)
        self._queued.set()

    def queue_pages(self, transfer: int, departure: Departure) -> None:
        self._turns.setdefault(transfer, deque()).append(departure)
        self._queued.set()

    def end(self) -> None:
        """Say goodbye once all that is queued has left. The peer then closes the connection."""
        self._ending = True
        self._queued.set()

    async def run(self, wire: Wire) -> None:
        """Ends only by raising."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for work in self._receive, self._send, self._watch:
                    tasks.create_task(work(wire))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _receive(self, wire: Wire) -> NoReturn:
        while True:
            kind, size, transfer, first = await wire.read_header()
            if (group := self._groups.get(kind)) is not None:
                layout = self._layouts[group]
                count, rest = divmod(size, layout.page_bytes)
                if rest or count > _frame_pages(layout):
                    raise LinkError(FOREIGN)
                data = (await wire.read(size)).reshape(count, layout.heads, layout.head_bytes)
                if arrival := self.arrivals.get(transfer):
                    arrival.put(self._pools, group, first, data)
            elif kind == Kind.MESSAGE and size <= MAX_MESSAGE_BYTES:
                await self._emit(Received(self.number, _decode((await wire.read(size)).data)))
            elif kind != Kind.HEARTBEAT or size:
                raise LinkError(FOREIGN)
            await asyncio.sleep(0)  # a socket that is always ready would keep other links from their turns

    async def _send(self, wire: Wire) -> None:
        while True:
            if self._messages:
                await wire.send(Kind.MESSAGE, msgspec.msgpack.encode(self._messages.popleft()))
            elif self._turns:
                await self._take_turn(wire, next(iter(self._turns)))
            elif self._ending:
                return wire.end()
            else:
                self._queued.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):
                        await self._queued.wait()
                    continue
                await wire.send(Kind.HEARTBEAT)
            await asyncio.sleep(0)

    async def _take_turn(self, wire: Wire, transfer: int) -> None:
        queue = self._turns[transfer]
        departure = queue[0]
        assert isinstance(departure, Departure)
        started, group, first = time.perf_counter(), departure.group, departure.first + departure.taken
        if (data := departure.take(self._pools, _frame_pages(self._layouts[group]))) is not None:
            await wire.send_pages(transfer, group, first, data)
            departure.seconds += time.perf_counter() - started
        if departure.done and not departure.revoked:
            sent = PagesSent(self.number, transfer, departure.first, departure.taken, departure.seconds, group)
            await self._emit(sent)
        if departure.done or departure.revoked:
            queue.popleft()
        while queue and not isinstance(message := queue[0], Departure):
            self._messages.append(message)
            queue.popleft()
        del self._turns[transfer]
        if queue:
            self._turns[transfer] = queue

    async def _watch(self, wire: Wire) -> NoReturn:
        """Counts beats and not seconds, so that a stall of this process is not held against the peer."""
        unheard = unread = 0
        while True:
            bytes_read, frames_sent = wire.bytes_read, wire.frames_sent
            await asyncio.sleep(BEAT_SECONDS)
            unheard = unheard + 1 if wire.bytes_read == bytes_read else 0
            unread = unread + 1 if wire.frames_sent == frames_sent else 0
            if max(unheard, unread) == MISSED_BEATS:
                raise silence()
            if len(self._messages) > MAX_UNSENT_MESSAGES:
                raise LinkError("does not keep up with its messages")


def patience() -> asyncio.Timeout:
    return asyncio.timeout(BEAT_SECONDS * MISSED_BEATS)


def silence() -> LinkError:
    return LinkError(f"has not answered for {BEAT_SECONDS * MISSED_BEATS:g} s")


def _frame_pages(layout: KvLayout) -> int:
    return max(1, FRAME_BYTES // layout.page_bytes)


def _decode(data: memoryview) -> PeerMessage:
    try:
        message: PeerMessage = _DECODER.decode(data)
    except (ValueError, RecursionError):
        raise LinkError(FOREIGN) from None
    return message
