"""The HTTP server: Uvicorn, without its own signal handling and main loop."""

import socket
from typing import Final

import uvicorn

from headrace.api.http.app import create_app
from headrace.api.http.protocol import Http1Protocol
from headrace.api.ports import BACKLOG
from headrace.service.service import Service

_KEEP_ALIVE_SECONDS: Final = 120  # longer than clients keep an idle connection, so none is closed under a request


class HttpServer:
    def __init__(self, service: Service, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=Http1Protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._listener = listener
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self) -> None:
        await self._server.startup([self._listener])

    async def close(self) -> None:
        await self._server.shutdown([self._listener])

    def hang_up(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
