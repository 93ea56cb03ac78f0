"""Keeps long work off the event loop, which carries every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Final, TypeVar

from headrace.utils.cancellation import run_cancellable

T = TypeVar("T")

# Efforts are rough microseconds. Below this one, waking a thread on a busy machine costs more than the work does.
INLINE_EFFORT: Final = 2000
HEAVY_EFFORT: Final = 200_000


class Workers:
    """Python code gives way to other threads, but one C call does not. A task must keep its C calls short."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._light = ThreadPoolExecutor(4, thread_name_prefix="headrace-worker")
        # Huge inputs queue among themselves, which also bounds the memory that they take at once.
        self._heavy = ThreadPoolExecutor(2, thread_name_prefix="headrace-heavy-worker")
        # A large body does not queue behind tokenizing: its twin on another worker waits only so long for word of it.
        self._parsing = ThreadPoolExecutor(1, thread_name_prefix="headrace-parser")
        self._closed = False

    def run(self, task: Callable[[], T], effort: int, parses: bool = False) -> asyncio.Future[T]:
        """Cancelling the future stops `task` at its next `check_cancelled`."""
        if effort >= INLINE_EFFORT and not self._closed:
            heavy = self._parsing if parses else self._heavy
            pool, cancelled = heavy if effort >= HEAVY_EFFORT else self._light, Event()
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
        """Tasks in hand still end, and later ones run inline: they word the last replies."""
        self._closed = True
        self._light.shutdown(wait=False)
        self._heavy.shutdown(wait=False)
        self._parsing.shutdown(wait=False)
