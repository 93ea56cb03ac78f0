"""Another client of the server, which notes its longest wait.

It runs in a process of its own. As a thread, it would also measure how long the benchmark holds its own GIL to send a
large call.
"""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Final
from urllib.parse import urlsplit

from benchmarks.limits.probe import TIMEOUT_SECONDS, connect, post

_POLL_SECONDS: Final = 0.002


class Bystander:
    """Streams tokens, or polls `/health` of an embedding model."""

    def __init__(self, url: str, streams: bool) -> None:
        self.longest_gap = 0.0
        self._command = [sys.executable, "-m", __name__, url, "stream" if streams else "poll"]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.readline()
            yield
            time.sleep(0.3)  # freeing what the call held may stall too
            self.longest_gap = float(process.communicate()[0])


class _Watcher:
    def __init__(self, url: str) -> None:
        self.longest_gap = 0.0
        self.has_arrivals = threading.Event()
        self._url = url
        self._last_arrival: float | None = None

    def stream(self) -> None:
        body = post("/v1/completions", prompt=[5], max_tokens=4000, ignore_eos=True, temperature=0, stream=True).body
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        address = urlsplit(self._url)
        while True:
            with socket.create_connection((address.hostname, address.port), TIMEOUT_SECONDS) as connection:
                connection.sendall(head % len(body) + body)
                self._last_arrival = None  # the wait for a first token is queueing, and no stall
                while data := connection.recv(1 << 20):
                    if b"data: " in data:
                        self._record_arrival()

    def poll(self) -> None:
        with closing(connect(self._url)) as connection:
            while True:
                connection.request("GET", "/health")
                connection.getresponse().read()
                self._record_arrival()

    def current_gap(self) -> float:
        now = time.perf_counter()
        return now - (self._last_arrival or now)

    def _record_arrival(self) -> None:
        self.longest_gap = max(self.longest_gap, self.current_gap())
        self._last_arrival = time.perf_counter()
        self.has_arrivals.set()
        time.sleep(_POLL_SECONDS)


def _watch(url: str, mode: str) -> None:
    """Prints a line once the watch has begun, and the longest gap once standard input closes."""
    watcher = _Watcher(url)
    threading.Thread(target=watcher.stream if mode == "stream" else watcher.poll, daemon=True).start()
    if not watcher.has_arrivals.wait(TIMEOUT_SECONDS):
        sys.exit("The bystander got no reply.")
    time.sleep(0.1)
    watcher.longest_gap = 0.0
    print(flush=True)
    sys.stdin.read()
    print(max(watcher.longest_gap, watcher.current_gap()))


if __name__ == "__main__":
    _watch(*sys.argv[1:])
