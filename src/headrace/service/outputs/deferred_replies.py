"""Deferred replies: the engine withholds a finished request's final output until some work of the caller's is done.

The caller of `Service.submit` passes a `defer` hook, which receives each sample's complete output. The hook may return
a future or an awaitable, and the reply is released when that completes.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from headrace.core.messages import Aborted, ReleaseReplyReq

logger = logging.getLogger(__name__)

DeferredWork: TypeAlias = Future[Any] | Awaitable[object] | None
_AnyFuture: TypeAlias = Future[Any] | asyncio.Future[Any]


class DeferredReplies:
    """Runs each withheld request's hook, and tells the engine to release the reply once that work is done."""

    def __init__(self, send: Callable[[ReleaseReplyReq], None]) -> None:
        self._send = send  # This is safe to call from any thread.
        self._waiting: dict[int, _AnyFuture] = {}

    def start(self, serial: int, hook: Callable[[], DeferredWork]) -> None:
        try:
            pending = hook()
            if pending is None:
                self._send(ReleaseReplyReq(serial))
                return
            if asyncio.iscoroutine(pending):
                pending = _without_exit(pending)
            future = pending if isinstance(pending, Future) else asyncio.ensure_future(pending)
            _on_own_loop(future, partial(future.add_done_callback, partial(self._release, serial)))
        except BaseException as error:  # Even a `sys.exit` in the hook must not stop the event loop.
            self._send(ReleaseReplyReq(serial, _failure(error)))
        else:
            self._waiting[serial] = future

    def end(self, serial: int) -> None:
        """Called on the request's final output. Cancels the hook's work if an abort came before it finished."""
        future = self._waiting.pop(serial, None)
        if future is not None and not future.done():
            with suppress(RuntimeError):  # the future's own loop has closed
                _on_own_loop(future, future.cancel)

    def _release(self, serial: int, future: _AnyFuture) -> None:
        if future.cancelled():
            self._send(ReleaseReplyReq(serial, Aborted("The work that the reply waited for was cancelled.", 500)))
        else:
            error = future.exception()
            self._send(ReleaseReplyReq(serial, None if error is None else _failure(error)))


async def _without_exit(work: Awaitable[object]) -> None:
    """Awaits `work`, and turns `SystemExit` and `KeyboardInterrupt` into a `RuntimeError`.

    If a task raised either of those two, asyncio would stop the whole event loop.
    """
    try:
        await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(repr(error)) from error


def _on_own_loop(future: _AnyFuture, action: Callable[[], object]) -> None:
    """Runs `action` on the event loop that `future` belongs to, which may be the caller's and not the service's.

    A `concurrent.futures.Future` is thread-safe and has no loop, so for it `action` runs at once.
    """
    if isinstance(future, Future):
        action()
    else:
        future.get_loop().call_soon_threadsafe(action)


def _failure(error: BaseException) -> Aborted:
    logger.error("The work that a reply waited for failed", exc_info=error)
    return Aborted(f"The work that the reply waited for failed: {error!r}", 500)
