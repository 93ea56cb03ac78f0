"""Uvicorn's HTTP/1.1 protocol, extended with per-connection deadlines and limits, and made to decline an `Upgrade`.

A request's "head" is its request line and headers. A "cycle" is Uvicorn's state for one request and its response. A
client "pipelines" when it sends further requests before the first is answered. To "linger" is to stop sending but keep
reading for a while before closing, so that a client which is still uploading receives the reply.

This is the only module that imports Uvicorn, and it relies on Uvicorn's internals. With the httptools parser, Uvicorn's
public settings cannot limit the size of a head or the time that it takes to arrive, limit the number of pipelined
requests, abort the running request of a pipeline on a disconnect, or linger. A protocol of our own over httptools would
need all the code here, and also response framing, `100-continue` and flow control.
`tests/api/test_uvicorn_internals.py` fails if an internal changes.
"""

import asyncio
import socket
import sys
import time
from types import SimpleNamespace
from typing import Any, Final, cast

import httptools
from msgspec.json import encode
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from headrace.api.http.connection.tracker import ConnectionTracker

MAX_HEAD_BYTES: Final = 64 << 10  # the request line and the headers
MAX_HEADERS: Final = 256
MAX_PIPELINED: Final = 64
MAX_PIPELINED_BYTES: Final = 1 << 20
HEAD_SECONDS: Final = 30
# Clients give up an idle connection sooner than this. The server therefore never closes a connection just as the client
# sends a new request on it.
IDLE_SECONDS: Final = 120
UNREAD_SECONDS: Final = 60

_LINGER_SECONDS: Final = 10
_UNSENT_KERNEL_BYTES: Final = 256 << 10
_PROBES: Final = (b"/health", b"/health_generate", b"/ready", b"/metrics")


class _StopParsingError(Exception):
    """Raised in a parser callback to stop httptools partway through its input, which nothing else can do."""


class ProtocolFactory:
    """Creates the protocol of each new connection, for `loop.create_server`."""

    def __init__(self, app: ASGIApp, tracker: ConnectionTracker) -> None:
        self._tracker = tracker
        self._state = ServerState()
        self._config = Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._config.load()

    def __call__(self) -> "Http1Protocol":
        return Http1Protocol(self._tracker, config=self._config, server_state=self._state, app_state={})

    @property
    def has_running_handlers(self) -> bool:
        """Whether any handler is still running. A handler may outlive its connection, as a weight update's does."""
        return bool(self._state.tasks)


class Http1Protocol(HttpToolsProtocol):
    """One HTTP/1.1 connection.

    Uvicorn parses the requests, and runs them one at a time. A request that arrives while another runs waits in
    `pipeline`. This class adds the limits on a head's size and on the pipeline's length, and reports to the
    `ConnectionTracker` whether the connection is waiting for its client.

    The tracker closes the connection at `closes_at`. That deadline applies only while no request is being handled. The
    deadline for a body is in `body_chunks`.
    """

    def __init__(self, tracker: ConnectionTracker, **uvicorn_arguments: Any) -> None:
        # The parser calls `on_body` for each chunk of a chunked body, and one read from the socket can hold 40,000 tiny
        # chunks. A Python method would be too slow for that, so the chunks are collected by `list.append`, and
        # `_flush_body_chunks` hands them to Uvicorn together.
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # type: ignore[method-assign, assignment]
        super().__init__(**uvicorn_arguments)
        self.closes_at: float | None = None
        self._tracker = tracker
        self._running: RequestResponseCycle | None = None
        self._in_head = self._in_body = self._done_reading = self._lingering = False
        # The bytes received since the last complete head or body chunk. Limiting them also bounds trailers and chunk
        # extensions.
        self._head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Have the kernel close a connection whose client reads nothing, and buffer little of its reply meanwhile.
        client_socket = transport.get_extra_info("socket")
        if sys.platform == "linux":  # Elsewhere, only `MAX_BUFFERED_BYTES` closes such a connection.
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_KERNEL_BYTES)
        self._set_deadline(HEAD_SECONDS)
        self._tracker.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, TimeoutError):
            self._tracker.log.warning("Closed a connection whose client had read nothing for %d s", UNREAD_SECONDS)
        self._tracker.remove(self)
        self._abandon_requests()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        self.cycle = cast(Any, None)  # Break the reference cycle, so the body is freed without a collection.

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser buffers an unfinished header of any length without calling back. To enforce `MAX_HEAD_BYTES`, it is
        # fed only as many bytes at a time as the limit still allows.
        while data and not self._done_reading:
            room = MAX_HEAD_BYTES - self._head_bytes
            data = self._feed(data[:room]) + data[room:]
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._reject(431, f"The request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes.")
            elif self._pipelined_bytes() > MAX_PIPELINED_BYTES:
                self._stop_pipelining()
        if self._in_body and self._running is None and not self.transport.is_closing():
            self._yield_to_event_loop()
        self._update_tracker()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        if self._running is None:
            self._set_deadline(HEAD_SECONDS)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._reject(431, f"The request is over the limit of {MAX_HEADERS} headers.")
            raise _StopParsingError
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self._offers_upgrade():
            return
        if len(self.pipeline) >= MAX_PIPELINED:
            self._close_after_replies()
            raise _StopParsingError
        overloaded = self._running is None and self._tracker.full and self.url not in _PROBES
        self.app = self._busy_reply() if overloaded else self.config.loaded_app
        super().on_headers_complete()
        self._in_head, self._in_body, self.closes_at = False, True, None
        # Give Uvicorn a transport whose `close` lingers if the client may still be sending.
        lingering_transport = SimpleNamespace(
            write=self.transport.write, is_closing=self.transport.is_closing, close=self._close
        )
        self.cycle.transport = cast(asyncio.Transport, lingering_transport)

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        self._flush_body_chunks()
        self._head_bytes, self._in_body = 0, False
        super().on_message_complete()
        if self._running is None:
            self._set_deadline(IDLE_SECONDS)

    def on_response_complete(self) -> None:
        self._running = None
        if not self._lingering:
            super().on_response_complete()
            if self._running is None:
                self._set_deadline(HEAD_SECONDS if self._in_head or self._in_body else IDLE_SECONDS)
        self._update_tracker()

    def buffered_bytes(self) -> int:
        return self._head_bytes + self._pipelined_bytes() + self.transport.get_write_buffer_size()

    def time_out(self) -> None:
        self.closes_at = None
        if not self._lingering and (self._in_head or self.cycle is None):
            self._tracker.log.warning("Closed a connection that sent no whole request within %d s", HEAD_SECONDS)
            if self._in_head:
                self._write_error(408, f"The request's headers did not arrive within {HEAD_SECONDS} s.")
        self.transport.close()

    def drop(self) -> None:
        self._abandon_requests()
        self.transport.abort()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _feed(self, data: bytes) -> bytes:
        """Parses `data`, and returns the bytes that must be parsed again, which are usually none.

        A request may offer to switch protocols with an `Upgrade` header, as Java's client does by default for HTTP/2.
        The parser stops at the end of such a head, and would lose the body. In that case this method starts a new
        parser, and returns the head without its `Upgrade` header, followed by the rest of `data`.
        """
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
            self._flush_body_chunks()
        except httptools.HttpParserError:
            self._reject(400, "Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as stop:
            if self._offers_upgrade():
                unparsed: bytes = self._head_without_offer() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                return unparsed
        return b""

    def _flush_body_chunks(self) -> None:
        if self._chunks:
            self._head_bytes = 0
            super().on_body(b"".join(self._chunks))
            self._chunks.clear()

    def _yield_to_event_loop(self) -> None:
        """Pauses reading for one iteration of the event loop.

        After a request has been rejected, the rest of its body still arrives, and no handler is there to slow it down.
        Without the pause, the event loop would read from this socket 32 times in a row while other connections waited.
        """
        self.flow.pause_reading()
        self.loop.call_soon(lambda: None if self.transport.is_closing() else self.flow.resume_reading())

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _head_without_offer(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join([start, *headers, b"", b""])

    def _set_deadline(self, seconds: float) -> None:
        self.closes_at = time.monotonic() + seconds

    def _update_tracker(self) -> None:
        self._tracker.update(self, waits_for_client=self._running is None or (self._in_body and not self.pipeline))

    def _pipelined_bytes(self) -> int:
        return sum(len(cycle.body) for cycle, _ in self.pipeline) if self.pipeline else 0

    def _stop_pipelining(self) -> None:
        """Discards the newest queued request, and closes the connection once the earlier requests are answered.

        The request is not lost, because HTTP requires a client to resend what a closed connection left unanswered.
        """
        self.pipeline.popleft()
        assert self._running, "requests are queued only behind one that runs"
        # Uvicorn keeps the newest request at the front of `pipeline`, and expects `cycle` to be that request's.
        self.cycle = self.pipeline[0][0] if self.pipeline else self._running
        self._in_body = False
        self._close_after_replies()

    def _close_after_replies(self) -> None:
        self._done_reading, self._head_bytes = True, 0
        self.cycle.keep_alive = False
        self.flow.resume_reading()  # A disconnect is noticed only by reading.

    def _reject(self, status: int, message: str) -> None:
        """Closes the connection because of an unreadable request. Earlier requests are still answered."""
        if self._done_reading:
            return
        if self._in_body and self.pipeline:
            self._stop_pipelining()
        elif self._running is not None and not self._in_body:
            self._close_after_replies()
        else:
            if not (self._in_body and self.cycle.response_started):
                self._write_error(status, message)
            self._abandon_requests()
            self._linger()

    def _write_error(self, status: int, message: str) -> None:
        body = _error_body(message)
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + headers + body)

    def _busy_reply(self) -> Response:
        limit = self._tracker.limit
        self._tracker.log.warning(
            "Refused a request: all %d connections are busy. A higher `ulimit -n` allows more", limit
        )
        body = _error_body(f"All {limit} connections of this server are busy. Try again shortly.")
        return Response(body, 503, {"retry-after": "1", "connection": "close"}, "application/json")

    def _abandon_requests(self) -> None:
        """Tells the running request that the client has disconnected, and drops the queued ones.

        Uvicorn tells only the newest request, which in a pipeline is not the one that is running.
        """
        if self._running is not None:
            self._running.disconnected = True
            self._running.message_event.set()
        self._running = None
        self.pipeline.clear()

    def _close(self) -> None:
        if (self._in_body or self._done_reading) and not self.transport.is_closing():
            self._linger()
        else:
            self.transport.close()

    def _linger(self) -> None:
        """Closes only the sending side, and discards further input for a while.

        A full close while the client is still sending would reset the connection, and the client would lose the reply.
        """
        self._done_reading = self._lingering = True
        self._head_bytes, self._running = 0, None
        self.pipeline.clear()
        self.flow.resume_reading()
        self.transport.write_eof()
        self._set_deadline(_LINGER_SECONDS)
        self._update_tracker()


def _error_body(message: str) -> bytes:
    return encode({"error": {"message": message}})
