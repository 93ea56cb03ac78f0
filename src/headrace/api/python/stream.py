"""The iterator that `Engine` returns for a stream. Closing or dropping it aborts its requests."""

import weakref
from collections import deque
from typing import Self

from headrace.api.python.loop_thread import LoopThread
from headrace.service.outputs.generate_reply import GenerateReplies
from headrace.service.protocol.generate_response import GenerateResponse


class Stream:
    """Yields the dicts ("frames") that a streamed `/generate` would send as events.

    It is both an iterator and an async iterator, and works from any thread or event loop.
    """

    def __init__(self, replies: GenerateReplies, thread: LoopThread) -> None:
        self._replies = replies
        self._thread = thread
        self._frames: deque[GenerateResponse] = deque()
        # This closes the generation once, either when it is called or when the stream is garbage-collected.
        self._abort = weakref.finalize(self, thread.post, replies.generation.close)

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> GenerateResponse:
        if not self._frames and self._abort.alive:
            try:
                self._frames += self._thread.call(self._replies.frames)
            finally:
                self._close_if_exhausted()
        if not self._frames:
            raise StopIteration
        return self._frames.popleft()

    async def __anext__(self) -> GenerateResponse:
        if not self._frames and self._abort.alive:
            try:
                self._frames += await self._thread.async_call(self._replies.frames)
            finally:
                self._close_if_exhausted()
        if not self._frames:
            raise StopAsyncIteration
        return self._frames.popleft()

    def close(self) -> None:
        self._frames.clear()
        self._abort()

    async def aclose(self) -> None:
        self.close()

    def _close_if_exhausted(self) -> None:
        """Closes the generation if its last frame has been fetched, or if the latest fetch produced no frames.

        Once the last frame is here, the caller may shut the engine down and still iterate, so the stream must not ask
        the engine again. A fetch without frames may have been interrupted and lost some, so the stream cannot go on.
        """
        if not self._frames or self._replies.generation.exhausted:
            self._abort()
