"""Runs the HTTP server until a signal stops it."""

import asyncio
import gc
import logging
import socket
from types import FrameType
from typing import Final

import uvicorn
import uvloop
from msgspec.structs import replace

from headrace.api.http.app import create_app
from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.service.service import Service

logger = logging.getLogger(__name__)

_BACKLOG: Final = 4096
_KEEP_ALIVE_SECONDS: Final = 120  # longer than clients keep an idle connection, so none is closed under a request
_LAST_FRAME_SECONDS: Final = 5  # how long an exit waits for a client that has stopped reading


def serve(args: ServerArgs) -> None:
    # The port comes first: a busy one should not cost a model load. Early clients wait in the backlog.
    with _listen(args.host, args.port) as listener, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = Service(replace(args, port=listener.getsockname()[1]), runner.get_loop())
        try:
            runner.run(_Server(service, runner.get_loop()).serve([listener]))
        finally:
            service.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise LaunchError(f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host.") from None


class _Server(uvicorn.Server):
    def __init__(self, service: Service, loop: asyncio.AbstractEventLoop) -> None:
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._loop = loop
        self._signalled = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second to look for a signal."""
        gc.freeze()  # what exists now is here to stay, and later collections need not walk it
        _announce(self._service)
        await self._signalled.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._hang_up if self.should_exit else self._signalled.set)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down")
        self._service.stop()
        self._loop.call_later(_LAST_FRAME_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        """Their handlers then end as they do when a client leaves."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _announce(service: Service) -> None:
    args = service.args
    url = f"http://[{args.host}]:{args.port}" if ":" in args.host else f"http://{args.host}:{args.port}"
    key = ' -H "Authorization: Bearer $KEY"' if args.api_key else ""
    body = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    logger.info("Serving %s at %s", service.reports.model_name, url)
    logger.info("Try: curl %s/v1/chat/completions%s -d '%s'", url, key, body)
