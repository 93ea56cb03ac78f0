"""A `Transport` whose links all share one thread. A second thread wakes the scheduler, so no lock delays a beat."""

import asyncio
import itertools
import logging
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Final

from headrace.core.kv_store import Pools
from headrace.features.disaggregation.peer_messages import PeerMessage
from headrace.features.disaggregation.transport.addresses import Peers
from headrace.features.disaggregation.transport.connection import PeerConnection, patience, silence
from headrace.features.disaggregation.transport.copies import Arrival, Departure
from headrace.features.disaggregation.transport.handshake import Identity, StrangerError, introduce, welcome
from headrace.features.disaggregation.transport.wire import LinkError, Wire
from headrace.features.disaggregation.transport_events import LinkEvent, LinkLost

logger = logging.getLogger(__name__)

MAX_UNPROVEN: Final = 256  # connections that have yet to shake hands; one more ends the oldest
MAX_ACCEPTED: Final = 4096  # links from decode workers; one more is closed
_MAX_EVENTS: Final = 4096  # that the scheduler has yet to take, before the links wait for it
_RETRY_SECONDS: Final = 0.05
_GOODBYE_SECONDS: Final = 2.0


class TcpTransport:
    def __init__(
        self,
        pools: Pools,
        identity: Callable[[], Identity],
        key: str | None,
        peers: Peers,
        listener: socket.socket | None,
    ) -> None:
        layouts = [pool.layout for pool in pools()]
        self.page_bytes: Final = [layout.page_bytes for layout in layouts]
        self.port: Final[int | None] = listener.getsockname()[1] if listener else None
        self._new_link = partial(PeerConnection, pools=pools, layouts=layouts, emit=self._emit)
        self._identity = identity
        self._key = key
        self._peers = peers
        self._listener = listener
        self._numbers = itertools.count()
        self._links: dict[int, PeerConnection] = {}
        self._callers: dict[int, asyncio.Task[None]] = {}  # by link, of those that `connect` made
        self._alarm: asyncio.TimerHandle | None = None
        self._unproven: dict[socket.socket, None] = {}  # oldest first
        self._events: deque[LinkEvent] = deque()
        self._news = threading.Event()
        self._loop = asyncio.SelectorEventLoop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="headrace-transport", daemon=True)

    def start(self, wake: Callable[[], None]) -> None:
        self._thread.start()
        threading.Thread(target=self._announce, args=[wake], name="headrace-transport-events", daemon=True).start()

    def wake_after(self, seconds: float) -> None:
        self._soon(partial(self._set_alarm, seconds))

    def take_events(self) -> list[LinkEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def connect(self, host: str, port: int) -> int:
        link = self._new_link(next(self._numbers))
        self._links[link.number] = link
        self._soon(partial(self._start_call, link, host, port))
        return link.number

    def disconnect(self, link: int) -> None:
        self._links.pop(link, None)
        self._soon(partial(self._end_call, link))

    def send(self, link: int, message: PeerMessage) -> None:
        if found := self._links.get(link):
            self._soon(partial(found.queue_message, message))

    def send_pages(
        self, link: int, transfer: int, first: int, pages: Sequence[int], tokens: int, group: int = 0
    ) -> Departure:
        departure = Departure(first, pages, tokens, group)
        if found := self._links.get(link):
            self._soon(partial(found.queue_pages, transfer, departure))
        return departure

    def receive_pages(self, link: int, transfer: int, *groups: Sequence[int]) -> Arrival:
        arrivals = found.arrivals if (found := self._links.get(link)) else {}
        arrivals[transfer] = Arrival(groups, forget=partial(arrivals.pop, transfer, None))
        return arrivals[transfer]

    def close(self) -> None:
        self._soon(self._closing.set)
        if self._thread.is_alive():
            self._thread.join()
        self._loop.close()
        if self._listener:
            self._listener.close()

    def _soon(self, work: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # once it is closed
            self._loop.call_soon_threadsafe(work)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _set_alarm(self, seconds: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(seconds, self._news.set)

    def _start_call(self, link: PeerConnection, host: str, port: int) -> None:
        name = f"The prefill worker at {host} port {port}"
        task = self._callers[link.number] = self._spawn(self._keep(link, name, partial(self._call, link, host, port)))
        task.add_done_callback(lambda _: self._callers.pop(link.number))

    def _end_call(self, link: int) -> None:
        if task := self._callers.get(link):
            task.cancel()

    def _run(self) -> None:
        if self._listener:
            self._spawn(self._accept(self._listener))
        self._loop.run_until_complete(self._stay_open())
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(self._tasks))
        self._news.set()

    async def _stay_open(self) -> None:
        """A worker that has drained may still owe its last handover to the network."""
        await self._closing.wait()
        for link in list(self._links.values()):  # the scheduler's thread may add one
            link.end()
        deadline = self._loop.time() + _GOODBYE_SECONDS
        while self._links and self._loop.time() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)

    def _announce(self, wake: Callable[[], None]) -> None:
        while self._news.wait() and not self._closing.is_set():
            self._news.clear()
            wake()

    async def _emit(self, event: LinkEvent) -> None:
        while len(self._events) >= _MAX_EVENTS:
            await asyncio.sleep(_RETRY_SECONDS)
        self._events.append(event)
        self._news.set()

    async def _keep(self, link: PeerConnection, name: str, life: Callable[[], Awaitable[None]]) -> None:
        try:
            await life()
        except Exception as error:
            lost = _as_link_error(error)
            self._links.pop(link.number, None)
            if not self._closing.is_set():
                logger.warning("%r", f"{name} {lost}")  # a client chose the host's name
            await self._emit(LinkLost(link.number, f"{name} {lost}.", lost.status))

    async def _call(self, link: PeerConnection, host: str, port: int) -> None:
        with ExitStack() as stack:
            async with patience():
                wire = Wire(stack.enter_context(await self._peers.call(host, port)))
                await introduce(wire, self._key, self._identity())
            await link.run(wire)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, address = await self._loop.sock_accept(listener)
            except OSError:  # such as too many open files
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._spawn(self._answer(connection, f"The decode worker at {address[0]}"))
            await asyncio.sleep(0)

    async def _answer(self, connection: socket.socket, name: str) -> None:
        with connection:
            if not (wire := await self._screen(connection, name)):
                return
            if len(self._links) >= MAX_ACCEPTED:
                logger.warning("%s is turned away: this worker has its limit of %d links", name, MAX_ACCEPTED)
                return
            link = self._new_link(next(self._numbers))
            self._links[link.number] = link
            await self._keep(link, name, partial(link.run, wire))

    async def _screen(self, connection: socket.socket, name: str) -> Wire | None:
        if len(self._unproven) >= MAX_UNPROVEN:
            del self._unproven[oldest := next(iter(self._unproven))]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._unproven[connection] = None
        try:
            wire = Wire(connection)
            async with patience():
                await welcome(wire, self._key, self._identity())
            return wire
        except (OSError, StrangerError):
            return None
        except LinkError as error:
            logger.warning("%s %s", name, error)
            return None
        finally:
            self._unproven.pop(connection, None)


def _as_link_error(error: Exception) -> LinkError:
    if isinstance(error, LinkError):
        return error
    if isinstance(error, OSError):
        return silence() if isinstance(error, TimeoutError) else LinkError("has closed the connection")
    logger.error("A KV transfer failed", exc_info=error)
    return LinkError(f"was lost to an error in a transfer ({error!r})")
