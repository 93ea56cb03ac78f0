"""Sends or aborts the samples of a large API call a slice at a time, with pauses in which other streams run."""

import asyncio
from collections.abc import Iterator
from typing import Final

_PAUSE_SECONDS: Final = 0.002


class SlicePacer:
    """Drives a generator that does one slice of work each time it is advanced, and pauses between the slices."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pausing = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, slices: Iterator[bool]) -> None:
        """Runs the first slice now, and any others in the background. `slices` yields True between two slices."""
        if next(slices, False):
            task = self._loop.create_task(self._run_rest(slices))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run_rest(self, slices: Iterator[bool]) -> None:
        await self._pause()
        for _ in slices:
            await self._pause()

    async def _pause(self) -> None:
        """Sleeps for a moment.

        Yielding once is not enough, because a token takes several iterations of the event loop to reach its socket.
        """
        # The lock makes the pauses of different calls follow one another. If they overlapped, one call would work
        # during another's pause, and the event loop would never be free.
        async with self._pausing:
            # This lets the event loop apply the engine's reply to the slice before the timed pause begins.
            await asyncio.sleep(0)
            await asyncio.sleep(_PAUSE_SECONDS)
