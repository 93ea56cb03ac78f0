"""Messages between the front end's process and the engine's."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from headrace.core.info import EngineInfo
from headrace.core.messages import EngineUpdate

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Launched(Struct, tag=True):
    info: EngineInfo


class Failed(Struct, tag=True):
    """The engine did not start, or has stopped."""

    message: str


class LogLine(Struct, tag=True):
    """A log record of the engine's process. The front end logs it, so that both follow one logging set-up."""

    name: str
    level: int
    message: str


FromEngine = EngineUpdate | Launched | Failed | LogLine


class Channel(Generic[Sent, Received]):
    """One end of a connection that carries MessagePack messages. Iterate over it to receive them.

    A thread does the writing, so `send` never blocks. Neither a step nor the event loop has to wait for the other
    process to read.
    """

    def __init__(self, connection: Connection, received: Any) -> None:
        self._connection = connection
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(received)
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="headrace-channel", daemon=True)
        self._writer.start()

    def __iter__(self) -> Iterator[Received]:
        """Yields messages until the other process exits."""
        with suppress(EOFError, OSError):
            while True:
                yield self._decoder.decode(self._connection.recv_bytes())

    def send(self, message: Sent) -> None:
        self._unsent.put(msgspec.msgpack.encode(message))

    def flush(self) -> None:
        """Writes the queued messages, and stops the writer."""
        self._unsent.put(None)
        self._writer.join()

    def _write(self) -> None:
        with suppress(OSError):
            while (data := self._unsent.get()) is not None:
                self._connection.send_bytes(data)
