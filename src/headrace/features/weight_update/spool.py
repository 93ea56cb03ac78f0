"""Holds tensors from their arrival to their update's end."""

import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from os import SEEK_END
from typing import IO

import numpy as np

from headrace.backends.ops import HostArray


class Spool:
    """In memory while `room` allows, and then in a temporary file that has no name."""

    def __init__(self, room: Callable[[], int]) -> None:
        self._room = room

    def keep(self, values: HostArray) -> Callable[[], HostArray]:
        """Copies `values`, which may lie in memory that the sender is about to reuse."""
        if values.nbytes <= self._room():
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
