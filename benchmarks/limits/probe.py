"""Sends a call, and measures its effect on the server's memory and on other clients."""

import http.client
import json
import select
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

TIMEOUT_SECONDS: Final = 900
_POLL_SECONDS: Final = 0.002


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    leave_after: float | None = None  # seconds without a reply, after which the client hangs up
    inflated_bytes: int = 0  # of a compressed body


@dataclass(frozen=True)
class Exchange:
    status: int  # 0 if the client left
    nbytes: int  # of the request and the reply
    start_of_reply: bytes = b""


def post(path: str, **body: object) -> Request:
    return Request(path, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)


def send(url: str, request: Request) -> Exchange:
    """Sends a request. The reply is counted and discarded, so that the client takes little CPU from the server."""
    nbytes = request.inflated_bytes or len(request.body)
    with closing(connect(url)) as connection:
        with suppress(ConnectionError):  # the server may refuse before it has read everything
            connection.request("POST", request.path, request.body, dict(request.headers))
        if request.leave_after is not None and not select.select([connection.sock], [], [], request.leave_after)[0]:
            return Exchange(0, nbytes)
        response = connection.getresponse()
        start = piece = response.read(1 << 16)
        while piece:
            nbytes += len(piece)
            piece = response.read(1 << 16)
        return Exchange(response.status, nbytes, start[:300])


def memory_mib(pid: int, kind: str) -> float:
    """Returns a process's memory: `kind` is VmRSS for the current value, or VmHWM for the peak since `reset_peak`."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


class Bystander:
    """Another client, which notes its longest wait. It streams tokens, or polls `/health` of an embedding model."""

    def __init__(self, url: str, streams: bool) -> None:
        self.longest_gap = 0.0
        self._url = url
        self._watch = self._stream if streams else self._poll
        self._last_arrival: float | None = None
        self._stopping = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, daemon=True)
        thread.start()
        while self._last_arrival is None and thread.is_alive():
            time.sleep(_POLL_SECONDS)
        time.sleep(0.1)
        self.longest_gap = 0.0
        try:
            yield
            time.sleep(0.3)  # freeing what the call held may stall too
        finally:
            self._stopping = True
            thread.join()

    def _record_arrival(self) -> None:
        now = time.perf_counter()
        self.longest_gap = max(self.longest_gap, now - (self._last_arrival or now))
        self._last_arrival = now
        time.sleep(_POLL_SECONDS)

    def _stream(self) -> None:
        body = post("/v1/completions", prompt=[5], max_tokens=4000, ignore_eos=True, temperature=0, stream=True).body
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        address = urlsplit(self._url)
        while not self._stopping:
            with socket.create_connection((address.hostname, address.port), TIMEOUT_SECONDS) as connection:
                connection.sendall(head % len(body) + body)
                self._last_arrival = None  # the wait for a first token is queueing, and no stall
                while not self._stopping and (data := connection.recv(1 << 20)):
                    if b"data: " in data:
                        self._record_arrival()

    def _poll(self) -> None:
        with closing(connect(self._url)) as connection:
            while not self._stopping:
                connection.request("GET", "/health")
                connection.getresponse().read()
                self._record_arrival()
