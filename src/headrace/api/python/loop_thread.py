"""An event loop on a thread of its own, so that callers need none, or may bring any."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from headrace.core.errors import RequestError

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="headrace-service", daemon=True)
        self._lock = threading.RLock()  # reentrant, because a finalizer may `post` at any point
        self._open = True
        self._thread.start()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Block until `work` is done. An interrupt cancels it."""
        self._refuse_own_thread()
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def run(self, action: Callable[[], T]) -> T:
        """As `call`, for a plain function."""

        async def work() -> T:
            return action()

        return self.call(work)

    async def async_call(self, work: Callable[[], Awaitable[T]]) -> T:
        return await asyncio.wrap_future(self._start(work))

    def post(self, callback: Callable[[], object]) -> None:
        """Run `callback` soon, unless the loop has stopped."""
        with self._lock:
            if self._open:
                self.loop.call_soon_threadsafe(callback)

    def close(self, wind_down: Callable[[], None] | None = None) -> None:
        """Take no more work, run `wind_down` on the loop, and let the work in hand end."""
        self._refuse_own_thread()
        with self._lock:
            if not self._open:
                return
            self._open = False
        asyncio.run_coroutine_threadsafe(self._finish(wind_down), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("A hook runs on the engine's event loop, where a blocking call would never return.")

    def _start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            return await work()

        with self._lock:
            if not self._open:
                raise RequestError("The engine has been shut down.", 503)
            return asyncio.run_coroutine_threadsafe(run(), self.loop)

    @staticmethod
    async def _finish(wind_down: Callable[[], None] | None) -> None:
        if wind_down is not None:
            wind_down()
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
