"""Runs the work on a large call in slices, with pauses in which other streams run."""

import asyncio
from collections.abc import Iterator
from typing import Final

_PAUSE_SECONDS: Final = 0.002


class SlicePacer:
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
        # Only one large call pauses at a time. Otherwise each would work during the other's pause.
        async with self._pausing:
            await asyncio.sleep(0)  # The engine's reply to the slice is applied here.
            await asyncio.sleep(_PAUSE_SECONDS)
