"""Buffers tensors from their arrival until their update is applied."""

import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from os import SEEK_END
from typing import IO

import numpy as np

from headrace.backends.ops import HostArray


class Spool:
    """Keeps tensors in memory while they fit in `free_bytes()`, and then in an unnamed temporary file."""

    def __init__(self, free_bytes: Callable[[], int]) -> None:
        self._free_bytes = free_bytes

    def keep(self, values: HostArray) -> Callable[[], HostArray]:
        """Copies `values`, whose memory the sender may be about to reuse, and returns a function that reads them."""
        if values.nbytes <= self._free_bytes():
            copy = values.copy()
            return lambda: copy
        offset, dtype, shape, size = self._file.seek(0, SEEK_END), values.dtype, values.shape, values.size
        self._file.write(np.ascontiguousarray(values).view(np.uint8).data)

        def read() -> HostArray:
            self._file.seek(offset)
            return np.fromfile(self._file, dtype, size).reshape(shape)

        return read

    def clear(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
