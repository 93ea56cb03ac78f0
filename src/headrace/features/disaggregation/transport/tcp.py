"""A `Transport` over TCP.

One thread runs all connections, and a second wakes the scheduler, so that waiting for the scheduler's lock never delays
a heartbeat.
"""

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

from headrace.core.kv_store import KvStores
from headrace.features.disaggregation.peer_messages import PeerMessage
from headrace.features.disaggregation.transport.addresses import PeerAllowlist
from headrace.features.disaggregation.transport.connection import PeerConnection, peer_timeout, timeout_error
from headrace.features.disaggregation.transport.copies import PageReceiver, PageSender
from headrace.features.disaggregation.transport.handshake import (
    KvCompatibility,
    NotAWorkerError,
    client_handshake,
    server_handshake,
)
from headrace.features.disaggregation.transport.wire import PeerError, Wire
from headrace.features.disaggregation.transport_events import ConnectionLost, TransportEvent

logger = logging.getLogger(__name__)

# The limit on connections that are still in the handshake. At the limit, a new connection closes the oldest.
MAX_HANDSHAKES: Final = 256
# The limit on connections from decode workers. Any further ones are closed.
MAX_ACCEPTED: Final = 4096
# Connections stall while this many events are waiting for the scheduler.
_MAX_EVENTS: Final = 4096
_RETRY_SECONDS: Final = 0.05
_FLUSH_SECONDS: Final = 2.0  # how long `close` waits for queued messages and pages to be sent


class TcpTransport:
    """Implements `Transport` with an asyncio loop on a thread of its own.

    The public methods run on the caller's thread, and hand their work to the loop through `_soon`. The loop reports
    back by appending to `_events`, which the connector collects with `take_events`. Only a prefill worker has a
    `listener`, and only a decode worker calls `connect`.
    """

    def __init__(
        self,
        pools: KvStores,
        identity: Callable[[], KvCompatibility],
        key: str | None,
        peers: PeerAllowlist,
        listener: socket.socket | None,
    ) -> None:
        layouts = [pool.layout for pool in pools()]
        self.page_bytes: Final = [layout.page_bytes for layout in layouts]
        self.port: Final[int | None] = listener.getsockname()[1] if listener else None
        self._new_connection = partial(PeerConnection, pools=pools, layouts=layouts, emit=self._emit)
        self._identity = identity
        self._key = key
        self._peers = peers
        self._listener = listener
        self._numbers = itertools.count()
        self._connections: dict[int, PeerConnection] = {}
        self._dial_tasks: dict[int, asyncio.Task[None]] = {}  # the task of each connection that `connect` opened
        self._timer: asyncio.TimerHandle | None = None
        self._handshaking: dict[socket.socket, None] = {}  # the sockets in the handshake, the oldest first
        self._events: deque[TransportEvent] = deque()
        self._wake_needed = threading.Event()
        self._loop = asyncio.SelectorEventLoop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="headrace-transport", daemon=True)

    def start(self, wake: Callable[[], None]) -> None:
        self._thread.start()
        threading.Thread(
            target=self._wake_scheduler, args=[wake], name="headrace-transport-events", daemon=True
        ).start()

    def wake_after(self, seconds: float) -> None:
        self._soon(partial(self._set_timer, seconds))

    def take_events(self) -> list[TransportEvent]:
        return [self._events.popleft() for _ in range(len(self._events))]

    def connect(self, host: str, port: int) -> int:
        connection = self._new_connection(next(self._numbers))
        self._connections[connection.number] = connection
        self._soon(partial(self._start_dial, connection, host, port))
        return connection.number

    def disconnect(self, connection: int) -> None:
        self._connections.pop(connection, None)
        self._soon(partial(self._cancel_dial, connection))

    def send(self, connection: int, message: PeerMessage) -> None:
        if found := self._connections.get(connection):
            self._soon(partial(found.queue_message, message))

    def send_pages(
        self, connection: int, transfer: int, first: int, pages: Sequence[int], tokens: int, group: int = 0
    ) -> PageSender:
        sender = PageSender(first, pages, tokens, group)
        if found := self._connections.get(connection):
            self._soon(partial(found.queue_pages, transfer, sender))
        return sender

    def receive_pages(self, connection: int, transfer: int, *groups: Sequence[int]) -> PageReceiver:
        receivers = found.receivers if (found := self._connections.get(connection)) else {}
        receivers[transfer] = PageReceiver(groups, forget=partial(receivers.pop, transfer, None))
        return receivers[transfer]

    def close(self) -> None:
        self._soon(self._closing.set)
        if self._thread.is_alive():
            self._thread.join()
        self._loop.close()
        if self._listener:
            self._listener.close()

    def _soon(self, work: Callable[[], None]) -> None:
        # A closed loop raises `RuntimeError`, and the work is then dropped.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(work)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return task

    def _set_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._wake_needed.set)

    def _start_dial(self, connection: PeerConnection, host: str, port: int) -> None:
        name = f"The prefill worker at {host} port {port}"
        task = self._dial_tasks[connection.number] = self._spawn(
            self._supervise(connection, name, partial(self._dial, connection, host, port))
        )
        task.add_done_callback(lambda _: self._dial_tasks.pop(connection.number))

    def _cancel_dial(self, connection: int) -> None:
        if task := self._dial_tasks.get(connection):
            task.cancel()

    def _run(self) -> None:
        if self._listener:
            self._spawn(self._accept(self._listener))
        self._loop.run_until_complete(self._stay_open())
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(self._tasks))
        self._wake_needed.set()

    async def _stay_open(self) -> None:
        """Waits for `close`, and then gives the connections a short time to send what they have queued.

        A worker whose requests have all finished may still have a `TransferDone` to send.
        """
        await self._closing.wait()
        # Iterate over a copy, because the scheduler's thread may add a connection.
        for connection in list(self._connections.values()):
            connection.end()
        deadline = self._loop.time() + _FLUSH_SECONDS
        while self._connections and self._loop.time() < deadline:
            await asyncio.sleep(_RETRY_SECONDS)

    def _wake_scheduler(self, wake: Callable[[], None]) -> None:
        while self._wake_needed.wait() and not self._closing.is_set():
            self._wake_needed.clear()
            wake()

    async def _emit(self, event: TransportEvent) -> None:
        while len(self._events) >= _MAX_EVENTS:
            await asyncio.sleep(_RETRY_SECONDS)
        self._events.append(event)
        self._wake_needed.set()

    async def _supervise(self, connection: PeerConnection, name: str, run: Callable[[], Awaitable[None]]) -> None:
        """Runs a connection, and reports its end as `ConnectionLost`."""
        try:
            await run()
        except Exception as error:
            lost = _as_peer_error(error)
            self._connections.pop(connection.number, None)
            if not self._closing.is_set():
                # A client chose the host's name, so it is logged with escapes.
                logger.warning("%r", f"{name} {lost}")
            await self._emit(ConnectionLost(connection.number, f"{name} {lost}.", lost.status))

    async def _dial(self, connection: PeerConnection, host: str, port: int) -> None:
        with ExitStack() as stack:
            async with peer_timeout():
                wire = Wire(stack.enter_context(await self._peers.connect(host, port)))
                await client_handshake(wire, self._key, self._identity())
            await connection.run(wire)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, address = await self._loop.sock_accept(listener)
            # The process may have too many open files, for example.
            except OSError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._spawn(self._serve(sock, f"The decode worker at {address[0]}"))
            await asyncio.sleep(0)

    async def _serve(self, sock: socket.socket, name: str) -> None:
        with sock:
            if not (wire := await self._handshake(sock, name)):
                return
            if len(self._connections) >= MAX_ACCEPTED:
                logger.warning("%s is refused: this worker has its limit of %d connections", name, MAX_ACCEPTED)
                return
            connection = self._new_connection(next(self._numbers))
            self._connections[connection.number] = connection
            await self._supervise(connection, name, partial(connection.run, wire))

    async def _handshake(self, sock: socket.socket, name: str) -> Wire | None:
        """Runs the handshake on an accepted socket. Returns None if it fails."""
        if len(self._handshaking) >= MAX_HANDSHAKES:
            oldest = next(iter(self._handshaking))
            del self._handshaking[oldest]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._handshaking[sock] = None
        try:
            wire = Wire(sock)
            async with peer_timeout():
                await server_handshake(wire, self._key, self._identity())
            return wire
        except (OSError, NotAWorkerError):
            return None
        except PeerError as error:
            logger.warning("%s %s", name, error)
            return None
        finally:
            self._handshaking.pop(sock, None)


def _as_peer_error(error: Exception) -> PeerError:
    if isinstance(error, PeerError):
        return error
    if isinstance(error, OSError):
        return timeout_error() if isinstance(error, TimeoutError) else PeerError("has closed the connection")
    logger.error("A KV transfer failed", exc_info=error)
    return PeerError(f"was lost to an error in a transfer ({error!r})")
