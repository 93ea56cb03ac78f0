"""An event loop on its own thread, so that `Engine` works from synchronous code and from any other event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from headrace.core.errors import RequestError

T = TypeVar("T")


class LoopThread:
    """Runs an event loop on a thread, and lets other threads and event loops start work on it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="headrace-service", daemon=True)
        # The garbage collector can run a `Stream`'s finalizer, which calls `post`, on a thread that already holds this
        # lock. The lock must therefore be reentrant.
        self._lock = threading.RLock()
        self._open = True
        self._thread.start()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` on the loop, blocks until it is done, and returns its result. Ctrl-C cancels the work."""
        self._check_not_on_loop_thread()
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def run(self, action: Callable[[], T]) -> T:
        """Like `call`, for a synchronous function."""

        async def work() -> T:
            return action()

        return self.call(work)

    async def async_call(self, work: Callable[[], Awaitable[T]]) -> T:
        return await asyncio.wrap_future(self._start(work))

    def post(self, callback: Callable[[], object]) -> None:
        """Schedules `callback` on the loop without waiting for it. Does nothing once `close` has been called."""
        with self._lock:
            if self._open:
                self.loop.call_soon_threadsafe(callback)

    def close(self, cleanup: Callable[[], None] | None = None) -> None:
        """Stops accepting work, runs `cleanup` on the loop, waits for the running tasks, and then ends the thread."""
        self._check_not_on_loop_thread()
        with self._lock:
            if not self._open:
                return
            self._open = False
        asyncio.run_coroutine_threadsafe(self._finish(cleanup), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def _check_not_on_loop_thread(self) -> None:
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
    async def _finish(cleanup: Callable[[], None] | None) -> None:
        if cleanup is not None:
            cleanup()
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
