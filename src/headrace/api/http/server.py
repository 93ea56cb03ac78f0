"""Accepts HTTP connections on a listening socket, and closes them at shutdown."""

import asyncio
import socket
from typing import Final

from headrace.api.body_budget import BodyBudget
from headrace.api.http.app import create_app
from headrace.api.http.connection.protocol import ProtocolFactory
from headrace.api.http.connection.tracker import ConnectionTracker
from headrace.api.ports import BACKLOG
from headrace.service.service import Service

_SHUTDOWN_POLL_SECONDS: Final = 0.1


class HttpServer:
    def __init__(self, service: Service, listener: socket.socket, budget: BodyBudget, max_connections: int) -> None:
        self._listener = listener
        self._tracker = ConnectionTracker(max_connections)
        self._factory = ProtocolFactory(create_app(service, budget), self._tracker)

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._factory, sock=self._listener, backlog=BACKLOG)
        self._watcher = asyncio.create_task(self._tracker.watch())

    async def close(self) -> None:
        self._server.close()
        self._listener.close()
        for connection in self._tracker.connections:
            connection.shutdown()
        while self._tracker.connections or self._factory.has_running_handlers:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        self._watcher.cancel()

    def drop_connections(self) -> None:
        for connection in self._tracker.connections:
            connection.drop()
