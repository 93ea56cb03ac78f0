"""Serves one engine over HTTP, gRPC or both, until a signal stops it."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from typing import Final, Protocol

import uvloop
from msgspec.structs import replace

from headrace.api.body_budget import BodyBudget
from headrace.api.http.origins import parse_origins
from headrace.api.http.server import HttpServer
from headrace.api.open_files import connection_limits, raise_file_limit
from headrace.api.ports import Ports, authority, open_ports
from headrace.config.model_args import ModelArgs
from headrace.service.service import Service

logger = logging.getLogger(__name__)

# How long a Python thread may keep the GIL while another thread wants it. Each engine step has to acquire the GIL
# several times, and may wait this long each time, so this is lower than Python's default of 5 ms.
_SWITCH_SECONDS: Final = 0.001

# At shutdown, clients get this long to read the rest of their replies after all requests have finished.
_DRAINED_SECONDS: Final = 30
# Clients get this long instead if a second signal aborted their requests.
_ABORTED_SECONDS: Final = 5
# A model step that is still running after that gets this long before the process exits anyway.
_LAST_STEP_SECONDS: Final = 2


class Frontend(Protocol):
    """The server of one protocol."""

    async def start(self) -> None: ...

    async def close(self) -> None:
        """Stops accepting calls, and waits until those in progress have ended."""

    def drop_connections(self) -> None:
        """Closes every connection at once. The handlers see this as a client disconnect."""


def serve(args: ModelArgs) -> None:
    parse_origins(args.server.allowed_origins)  # A bad origin is reported before the model loads.
    raise_file_limit()
    with open_ports(args.server) as ports, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        service = Service(replace(args, server=ports.args), runner.get_loop())
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            runner.run(_run(service, ports))
        except BaseException:
            service.close()
            raise
        _close_or_exit(service)


async def _run(service: Service, ports: Ports) -> None:
    await service.start()
    budget, limits = BodyBudget(), connection_limits(with_grpc=ports.grpc is not None)
    frontends: list[Frontend] = [HttpServer(service, ports.http, budget, limits.http)]
    if ports.grpc:
        from headrace.api.grpc.server import GrpcServer

        frontends.append(GrpcServer(service, ports.grpc, budget, limits.grpc))
    shutdown = _Shutdown(service, frontends)
    for frontend in frontends:
        await frontend.start()
    gc.freeze()  # Objects from start-up live forever, so later collections can skip them.
    _log_addresses(service)
    await shutdown.wait()


class _Shutdown:
    """Shuts the server down in stages, on SIGINT or SIGTERM.

    The first signal drains the server: it refuses new requests and lets the live ones finish. The second signal aborts
    the live requests, and the third drops all connections.
    """

    def __init__(self, service: Service, frontends: list[Frontend]) -> None:
        self._service = service
        self._frontends = frontends
        self._loop = asyncio.get_running_loop()
        self._signals = 0
        self._signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._on_signal)

    async def wait(self) -> None:
        await self._signalled.wait()
        await self._service.drain()
        logger.info("Shutting down")
        self._service.stop()
        self._loop.call_later(_DRAINED_SECONDS, self._drop_connections)
        await asyncio.gather(*(frontend.close() for frontend in self._frontends))

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals == 1:
            logger.info("Draining: live requests will finish. Press Ctrl-C or signal again to abort them.")
            self._signalled.set()
        elif self._signals == 2:
            logger.info("Aborting live requests")
            self._service.stop()
            self._loop.call_later(_ABORTED_SECONDS, self._drop_connections)
        else:
            self._drop_connections()

    def _drop_connections(self) -> None:
        for frontend in self._frontends:
            frontend.drop_connections()


def _close_or_exit(service: Service) -> None:
    """Closes the service, or exits the process if closing hangs.

    Closing waits for the engine's thread, which cannot be interrupted while it is in native code. Exiting without it
    loses nothing, because every connection has already ended.
    """
    closing = threading.Thread(target=service.close, name="headrace-close", daemon=True)
    closing.start()
    closing.join(_LAST_STEP_SECONDS)
    if closing.is_alive():
        logger.warning("Exiting while a model step is still running")
        os._exit(0)


def _log_addresses(service: Service) -> None:
    args, name = service.args.server, service.reports.model_name
    main = authority(args.host, args.port)
    key = ' -H "Authorization: Bearer $KEY"' if args.api_key else ""
    if args.grpc_mode:
        logger.info("Serving %s at grpc://%s", name, main)
        logger.info("Serving metrics and health at http://%s", authority(args.host, args.grpc_http_sidecar_port or 0))
        logger.info("Try: grpcurl -plaintext%s %s sglang.grpc.scheduler.SglangScheduler/GetModelInfo", key, main)
        return
    if args.grpc_port:
        logger.info("Serving %s at grpc://%s", name, authority(args.host, args.grpc_port))
    body = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    logger.info("Serving %s at http://%s", name, main)
    logger.info("Try: curl http://%s/v1/chat/completions%s -d '%s'", main, key, body)
