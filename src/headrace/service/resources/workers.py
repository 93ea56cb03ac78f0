"""Keeps long work off the event loop, which carries every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Final, TypeVar

from headrace.utils.cancellation import run_cancellable

T = TypeVar("T")

# Costs are rough microseconds. Below this one, waking a thread on a busy machine takes longer than the work.
OFFLOAD_COST_US: Final = 2000
HEAVY_COST_US: Final = 200_000


class WorkerThreads:
    """Runs tasks inline or on a thread, by cost. A task must keep its C calls short, because each one holds the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._light = ThreadPoolExecutor(4, thread_name_prefix="headrace-worker")
        # Huge inputs have their own queue, which also bounds the memory that they take at once.
        self._heavy = ThreadPoolExecutor(2, thread_name_prefix="headrace-heavy-worker")
        # A large body must not queue behind tokenizing: its peer request on another worker would time out meanwhile.
        self._parsing = ThreadPoolExecutor(1, thread_name_prefix="headrace-parser")
        self._closed = False

    def run(self, task: Callable[[], T], cost_us: int, parses: bool = False) -> asyncio.Future[T]:
        """Cancelling the future stops `task` at its next `check_cancelled`."""
        if cost_us >= OFFLOAD_COST_US and not self._closed:
            heavy = self._parsing if parses else self._heavy
            pool, cancelled = heavy if cost_us >= HEAVY_COST_US else self._light, Event()
            future = self._loop.run_in_executor(pool, run_cancellable, task, cancelled)
            future.add_done_callback(lambda _: cancelled.set())
            return future
        done: asyncio.Future[T] = self._loop.create_future()
        try:
            done.set_result(task())
        except Exception as error:
            done.set_exception(error)
        return done

    def close(self) -> None:
        """Running tasks finish. Later tasks, which format the last replies, run inline."""
        self._closed = True
        self._light.shutdown(wait=False)
        self._heavy.shutdown(wait=False)
        self._parsing.shutdown(wait=False)
