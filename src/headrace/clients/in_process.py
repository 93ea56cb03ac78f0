"""Calls the server's ASGI application in this process, without opening a port."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import httpx2
from msgspec.structs import replace
from starlette.types import ASGIApp, Message

from headrace.api.http.app import create_app
from headrace.config.model_args import ModelArgs
from headrace.service.service import Service


@contextmanager
def loaded(args: ModelArgs, runner: asyncio.Runner) -> Iterator[Service]:
    """Loads the model, and yields its running service until the block ends.

    `--api-key` and `--grpc-mode` are ignored, so that a server's `--config` file can be used unchanged.
    """
    server = replace(args.server, api_key=None, grpc_mode=False)
    service = Service(replace(args, server=server), runner.get_loop())
    try:
        runner.run(service.start())
        # As in a server, hand over the GIL often, so that a busy event loop does not delay the engine's steps.
        sys.setswitchinterval(0.001)
        gc.freeze()
        yield service
    finally:
        service.close()


class AppTransport(httpx2.AsyncBaseTransport):
    """An ASGI transport that, unlike httpx2's own, streams and treats an early close as a client disconnect."""

    def __init__(self, service: Service) -> None:
        self._app = create_app(service)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = _Exchange(self._app, request)
        try:
            start = await exchange.next_message()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx2.Response(start["status"], headers=start["headers"], stream=exchange)


class _Exchange(httpx2.AsyncByteStream):
    """One request, running as a task in the ASGI application. Iterating over it yields the response body."""

    def __init__(self, app: ASGIApp, request: httpx2.Request) -> None:
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        self._to_app: asyncio.Queue[Message] = asyncio.Queue()
        self._from_app: asyncio.Queue[Message | None] = asyncio.Queue()
        self._to_app.put_nowait({"type": "http.request", "body": request.content})
        self._running = asyncio.ensure_future(app(scope, self._to_app.get, self._from_app.put))
        self._running.add_done_callback(lambda _: self._from_app.put_nowait(None))

    async def next_message(self) -> Message:
        if (message := await self._from_app.get()) is None:
            raise httpx2.ReadError("the reply was cut short")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.next_message()
            more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._to_app.put_nowait({"type": "http.disconnect"})
        await self._running
