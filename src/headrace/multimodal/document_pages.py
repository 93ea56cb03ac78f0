"""Measures and draws the pages of a PDF or a TIFF, in another process: a file may crash or hang its reader."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import msgspec

from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages_child import MEMORY_BYTES, SECONDS, Answer, Order

CHILD_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.multimodal.document_pages_child")
_CHILDREN_AT_ONCE: Final = 4


class SheetReader:
    """Each order gets a new process, so a document holds none between its windows."""

    def __init__(self, command: tuple[str, ...] = CHILD_COMMAND, seconds: float = SECONDS) -> None:
        self._command = command
        self._seconds = seconds
        self._turns = asyncio.Semaphore(_CHILDREN_AT_ONCE)
        self._threads = ThreadPoolExecutor(_CHILDREN_AT_ONCE, thread_name_prefix="headrace-sheets")

    async def read(self, order: Order) -> Answer:
        """Raises `ImageError`. Cancelling it ends the process."""
        async with self._turns:
            # A session of its own, so that Ctrl-C lets the document drain with the server.
            child = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, self._converse, child, order)
            finally:
                child.kill()

    def _converse(self, child: subprocess.Popen[bytes], order: Order) -> Answer:
        with child:
            try:
                output, _ = child.communicate(msgspec.msgpack.encode(order), self._seconds)
            except subprocess.TimeoutExpired:
                child.kill()
                raise ImageError(f"takes more than {self._seconds:g} s to read") from None
        if child.returncode:
            raise ImageError(
                f"is damaged, or needs more than {MEMORY_BYTES >> 30} GiB of memory: "
                f"its reader ended with status {child.returncode}"
            )
        answer = msgspec.msgpack.decode(output, type=Answer)
        if answer.problem:
            raise ImageError(answer.problem)
        return answer
