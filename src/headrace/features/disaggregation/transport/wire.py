"""Frames on a socket. Payloads go from and to arrays, with no buffer in between."""

import asyncio
import socket
import struct
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import HeadraceError

_HEADER: Final = struct.Struct("<BIqI")
FOREIGN: Final = "does not speak Headrace's transfer protocol"


class LinkError(HeadraceError):
    """Ends a link. The message goes on a sentence that begins with the peer's name."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


class Kind(IntEnum):
    HANDSHAKE = 1
    HEARTBEAT = 2
    MESSAGE = 3
    PAGES = 4
    WINDOW_PAGES = 5


PAGE_KINDS: Final = (Kind.PAGES, Kind.WINDOW_PAGES)  # by layer group


class Header(NamedTuple):
    kind: int
    size: int
    transfer: int  # these two are for pages
    first: int


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.bytes_read = 0
        self.frames_sent = 0
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def read(self, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        room = data.data
        while room:
            if not (count := await self._loop.sock_recv_into(self._socket, room)):
                raise ConnectionResetError
            self.bytes_read += count
            room = room[count:]
        return data

    async def read_header(self) -> Header:
        return Header(*_HEADER.unpack((await self.read(_HEADER.size)).data))

    async def write(self, data: bytes | memoryview) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def send(self, kind: Kind, payload: bytes = b"") -> None:
        await self.write(_HEADER.pack(kind, len(payload), 0, 0) + payload)
        self.frames_sent += 1

    async def send_pages(self, transfer: int, group: int, first: int, data: NDArray[np.uint8]) -> None:
        await self.write(_HEADER.pack(PAGE_KINDS[group], data.size, transfer, first))
        await self.write(data.reshape(-1).data)
        self.frames_sent += 1

    def end(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def drain(self) -> None:
        """Closing with bytes unread would reset the connection, and the peer might lose our last words."""
        while await self._loop.sock_recv(self._socket, 4096):
            pass
