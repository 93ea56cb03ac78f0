"""Keeps long work off the event loop, which carries every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Final, TypeVar

from msgspec import Struct

from headrace.utils.cancellation import run_cancellable

T = TypeVar("T")


class InputSize(Struct, frozen=True, gc=False):
    """The amount of input that a task processes, which decides whether it runs on the event loop or on a thread."""

    items: int = 0  # prompts, samples or replies
    costly_values: int = 0  # characters to tokenize, tokens to decode or logprobs to format
    cheap_values: int = 0  # bytes, token ids or floats that are only parsed, scanned or copied

    @property
    def is_large(self) -> bool:
        """Whether the task leaves the event loop."""
        return self._multiple_of_limit() >= 1

    @property
    def is_huge(self) -> bool:
        return self._multiple_of_limit() >= _HUGE_MULTIPLE

    def _multiple_of_limit(self) -> float:
        return (
            self.items / _LIMIT.items
            + self.costly_values / _LIMIT.costly_values
            + self.cheap_values / _LIMIT.cheap_values
        )


# A task moves to a thread once its input reaches this size. Each of the three amounts takes about 2 ms to process. For
# less work, waking a thread on a busy machine costs more than the work itself.
_LIMIT: Final = InputSize(items=150, costly_values=2000, cheap_values=32_000)
_HUGE_MULTIPLE: Final = 100

# For inputs that cannot be measured beforehand, such as a regex to compile or an image to decode.
LARGE: Final = InputSize(items=_LIMIT.items)
HUGE: Final = InputSize(items=_LIMIT.items * _HUGE_MULTIPLE)


class WorkerThreads:
    """Runs each task either inline on the event loop or on a thread, depending on the size of its input.

    A task must keep each call into C code short. Such a call holds the GIL, and so stalls the event loop even from
    another thread.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._light = ThreadPoolExecutor(4, thread_name_prefix="headrace-worker")
        # Huge inputs have their own queue, which also bounds the memory that they take at once.
        self._heavy = ThreadPoolExecutor(2, thread_name_prefix="headrace-heavy-worker")
        # Reading and checking a huge request has its own thread, so that it does not queue behind tokenizing. Under
        # prefill/decode disaggregation, the request's peer on the other worker would time out during that wait.
        self._parsing = ThreadPoolExecutor(1, thread_name_prefix="headrace-parser")
        self._closed = False

    def run(self, task: Callable[[], T], size: InputSize, ahead_of_tokenizing: bool = False) -> asyncio.Future[T]:
        """Runs `task` inline if `size` is small, and otherwise on a thread.

        Cancelling the future stops the task at its next `check_cancelled`. Set `ahead_of_tokenizing` for a task that
        reads or checks a request. If such a task is huge, it runs on the parser's thread, so it does not queue behind
        huge tokenizing tasks.
        """
        if size.is_large and not self._closed:
            heavy = self._parsing if ahead_of_tokenizing else self._heavy
            pool = heavy if size.is_huge else self._light
            cancelled = Event()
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
