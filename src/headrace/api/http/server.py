"""Runs the HTTP server until a signal stops it."""

import asyncio
import gc
import logging
import os
import socket
import sys
import threading
from types import FrameType
from typing import Final

import uvicorn
import uvloop
from msgspec.structs import replace

from headrace.api.http.app import create_app
from headrace.api.http.protocol import Http1Protocol
from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.service.service import Service

logger = logging.getLogger(__name__)

_BACKLOG: Final = 4096
_KEEP_ALIVE_SECONDS: Final = 120  # longer than clients keep an idle connection, so none is closed under a request
_SWITCH_SECONDS: Final = 0.001  # a step takes the GIL several times, and waits this long for a busy thread each time

# How long an exit waits for clients to read their last frames, after a drain and after an abort, and then for a step.
_DRAINED_SECONDS: Final = 30
_ABORTED_SECONDS: Final = 5
_LAST_STEP_SECONDS: Final = 2


def serve(args: ServerArgs) -> None:
    # The port comes first: a busy one should not cost a model load. Early clients wait in the backlog.
    with _listen(args.host, args.port) as listener, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = Service(replace(args, port=listener.getsockname()[1]), runner.get_loop())
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            runner.run(_Server(service, runner.get_loop()).serve([listener]))
        except BaseException:
            service.close()
            raise
        _close_or_exit(service)


def _close_or_exit(service: Service) -> None:
    """Every client has its answer by now. A thread that is stuck in native code cannot be stopped, only left."""
    closing = threading.Thread(target=service.close, name="headrace-close", daemon=True)
    closing.start()
    closing.join(_LAST_STEP_SECONDS)
    if closing.is_alive():
        logger.warning("Exiting while a model step is still running")
        os._exit(0)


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
            http=Http1Protocol,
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
        self._signals = 0
        self._signalled = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second to look for a signal."""
        gc.freeze()  # what exists now is here to stay, and later collections need not walk it
        _announce(self._service)
        await self._signalled.wait()
        await self._service.drain()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._take_signal)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down")
        self._service.stop()
        self._loop.call_later(_DRAINED_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _take_signal(self) -> None:
        self._signals += 1
        if self._signals == 1:
            logger.info("Draining: live requests will finish. Press Ctrl-C or signal again to abort them.")
            self._signalled.set()
        elif self._signals == 2:
            logger.info("Aborting live requests")
            self._service.stop()
            self._loop.call_later(_ABORTED_SECONDS, self._hang_up)
        else:
            self._hang_up()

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
