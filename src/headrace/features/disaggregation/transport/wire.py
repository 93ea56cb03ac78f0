"""Framing on a socket. Payloads are read into and sent from arrays, without an intermediate buffer.

A frame is a `FrameHeader` followed by `size` bytes, which hold a MessagePack value or KV pages. A heartbeat frame has
no payload.
"""

import asyncio
import socket
import struct
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import HeadraceError

_HEADER: Final = struct.Struct("<BIqI")
WRONG_PROTOCOL: Final = "does not speak Headrace's transfer protocol"


class PeerError(HeadraceError):
    """Ends a connection. The message completes a sentence that begins with the peer's name."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class Kind(IntEnum):
    HANDSHAKE = 1
    HEARTBEAT = 2
    MESSAGE = 3
    # A page frame's kind is `PAGES` plus the index of its cache group, so this must stay the last kind.
    PAGES = 4


class FrameHeader(NamedTuple):
    kind: int
    size: int
    transfer: int  # the transfer's number, in a page frame
    first: int  # the index in the transfer of a page frame's first page


class Wire:
    """Reads and writes the frames of one socket. Its counters tell the connection whether the peer is alive."""

    def __init__(self, sock: socket.socket) -> None:
        self.bytes_read = 0
        self.frames_sent = 0
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read(self, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        unfilled = data.data
        while unfilled:
            if not (count := await self._loop.sock_recv_into(self._socket, unfilled)):
                raise ConnectionResetError
            self.bytes_read += count
            unfilled = unfilled[count:]
        return data

    async def read_header(self) -> FrameHeader:
        return FrameHeader(*_HEADER.unpack((await self.read(_HEADER.size)).data))

    async def write(self, data: bytes | memoryview) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def send(self, kind: Kind, payload: bytes = b"") -> None:
        await self.write(_HEADER.pack(kind, len(payload), 0, 0) + payload)
        self.frames_sent += 1

    async def send_pages(self, transfer: int, group: int, first: int, data: NDArray[np.uint8]) -> None:
        await self.write(_HEADER.pack(Kind.PAGES + group, data.size, transfer, first))
        await self.write(data.reshape(-1).data)
        self.frames_sent += 1

    def end(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def drain(self) -> None:
        """Discards input until the other end closes.

        Closing a socket that has unread bytes resets the connection, and the other end could then lose our reply.
        """
        while await self._loop.sock_recv(self._socket, 4096):
            pass
