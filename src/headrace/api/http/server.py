"""The HTTP server: Uvicorn, without its own signal handling and main loop."""

import asyncio
import socket
from functools import partial
from typing import cast

import uvicorn

from headrace.api.body_budget import BodyBudget
from headrace.api.http.app import create_app
from headrace.api.http.connections import Connections
from headrace.api.http.protocol import IDLE_SECONDS, Http1Protocol
from headrace.api.ports import BACKLOG
from headrace.service.service import Service


class HttpServer:
    def __init__(self, service: Service, listener: socket.socket, budget: BodyBudget, max_connections: int) -> None:
        self._connections = Connections(max_connections)
        config = uvicorn.Config(
            create_app(service, budget),
            http=cast(type[asyncio.Protocol], partial(Http1Protocol, self._connections)),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
        )
        config.load()
        self._listener = listener
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self) -> None:
        await self._server.startup([self._listener])
        self._watching = asyncio.create_task(self._connections.watch())

    async def close(self) -> None:
        await self._server.shutdown([self._listener])
        self._watching.cancel()

    def hang_up(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
