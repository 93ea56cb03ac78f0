"""Measures and renders the pages of a PDF or TIFF in a child process, because a file may crash or hang its parser."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Final

import msgspec

from headrace.core.multimodal import ImageError
from headrace.multimodal.document_pages_child import MEMORY_BYTES, SECONDS, RenderRequest, RenderResult

CHILD_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.multimodal.document_pages_child")
_MAX_CHILDREN: Final = 4


class PageRenderer:
    """Runs each `RenderRequest` in a new child process.

    A long document is rendered in page groups, a few of its pages at a time. No process is kept while the model works
    on a page group.
    """

    def __init__(self, command: tuple[str, ...] = CHILD_COMMAND, seconds: float = SECONDS) -> None:
        self._command = command
        self._timeout = seconds
        self._semaphore = asyncio.Semaphore(_MAX_CHILDREN)
        self._threads = ThreadPoolExecutor(_MAX_CHILDREN, thread_name_prefix="headrace-pages")

    async def read(self, request: RenderRequest) -> RenderResult:
        """Measures or renders the requested pages. Raises `ImageError` if the file cannot be read.

        Cancelling this coroutine kills the child process.
        """
        async with self._semaphore:
            # In its own session the child gets no Ctrl-C, so a document can finish while the server drains.
            child = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            try:
                return await asyncio.get_running_loop().run_in_executor(
                    self._threads, self._communicate, child, request
                )
            finally:
                child.kill()

    def _communicate(self, child: subprocess.Popen[bytes], request: RenderRequest) -> RenderResult:
        with child:
            try:
                output, _ = child.communicate(msgspec.msgpack.encode(request), self._timeout)
            except subprocess.TimeoutExpired:
                child.kill()
                raise ImageError(f"takes more than {self._timeout:g} s to read") from None
        if child.returncode:
            raise ImageError(
                f"is damaged, or needs more than {MEMORY_BYTES >> 30} GiB of memory: "
                f"its reader ended with status {child.returncode}"
            )
        result = msgspec.msgpack.decode(output, type=RenderResult)
        if result.error:
            raise ImageError(result.error)
        return result
