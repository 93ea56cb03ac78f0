"""A connection between rank 0 and another rank, with heartbeats to detect a peer that dies or freezes."""

import socket
import threading
from contextlib import suppress
from io import BufferedIOBase
from queue import Empty, SimpleQueue
from typing import Any, Final

import msgspec
import numpy as np

from headrace.backends.dtypes import BFLOAT16
from headrace.runner.distributed.failure_monitor import FailureMonitor, RankLost

_HEARTBEAT_SECONDS: Final = 1.0
_LAST_FRAME_SECONDS: Final = 0.2  # how long the last frame may take to be written
_HEADER_BYTES: Final = 8


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_pack_array)


def decode(data: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_unpack_array)


def _pack_array(values: Any) -> object:
    return values.dtype.name, values.shape, np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _unpack_array(_: Any, packed: Any) -> Any:
    dtype, shape, data = packed
    return np.frombuffer(data, BFLOAT16 if dtype == BFLOAT16.name else dtype).reshape(shape)


def write_frame(file: BufferedIOBase, data: bytes, last: bool = False) -> None:
    """Writes a length and then `data`. A negative length marks the last frame, which says why the sender stops."""
    file.write((-len(data) if last else len(data)).to_bytes(_HEADER_BYTES, signed=True))
    file.write(data)
    file.flush()


def read_frame(file: BufferedIOBase, max_bytes: int = 1 << 40) -> tuple[bytes, bool]:
    """Returns a frame's data, and whether it is the last. Raises `EOFError` if it is cut short or too long."""
    header = file.read(_HEADER_BYTES)
    length = int.from_bytes(header, signed=True)
    if len(header) < _HEADER_BYTES or abs(length) > max_bytes or len(data := file.read(abs(length))) < abs(length):
        raise EOFError
    return data, length < 0


class RankConnection:
    """A connection to another rank, with a writer thread and a reader thread.

    `send` only queues the data, so it never blocks and is safe even in a finalizer. An idle connection sends an empty
    frame every second, and a peer that is silent for `timeout` seconds counts as frozen. However the connection ends,
    the reader thread reports that to the `FailureMonitor`.
    """

    def __init__(self, connection: socket.socket, peer: int, monitor: FailureMonitor, timeout: float) -> None:
        self.timed_out = False
        self._connection = connection
        self._peer = peer
        self._monitor = monitor
        self._unsent: SimpleQueue[tuple[bytes, bool]] = SimpleQueue()
        self._unread: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="headrace-link", daemon=True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(timeout)
        self.send(b"")
        self._writer.start()
        monitor.on_failure(self._close)
        threading.Thread(target=self._read, name="headrace-link", daemon=True).start()

    def send(self, data: bytes) -> None:
        self._unsent.put((data, False))

    def receive(self, kind: Any) -> Any:
        if (data := self._unread.get()) is None:
            raise RankLost(self._monitor.cause)
        return decode(data, kind)

    def _close(self, cause: str) -> None:
        self._unsent.put((cause.encode(errors="backslashreplace"), True))
        self._writer.join(_LAST_FRAME_SECONDS)
        self._unread.put(None)

    def _write(self) -> None:
        last = False
        with suppress(OSError), self._connection.makefile("wb") as file:
            while not last:
                try:
                    data, last = self._unsent.get(timeout=_HEARTBEAT_SECONDS)
                except Empty:
                    data = b""
                write_frame(file, data, last)
                del data

    def _read(self) -> None:
        with self._connection, self._connection.makefile("rb") as file:
            self._monitor.fail(self._read_to_the_end(file))

    def _read_to_the_end(self, file: BufferedIOBase) -> str:
        """Queues incoming messages until the connection ends, and returns why it ended."""
        try:
            while True:
                data, last = read_frame(file)
                if last:
                    return data.decode(errors="replace")
                if data:
                    self._unread.put(data)
        except TimeoutError:
            self.timed_out = True
            return f"rank {self._peer} was silent for {self._connection.gettimeout():g} seconds"
        except (OSError, EOFError):
            return f"rank {self._peer} has gone"
        except MemoryError:
            return f"there was no memory for a message from rank {self._peer}"
