"""The calls between a begin and an end, which apply together or not at all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.features.weight_update.incoming_tensors import UpdateError
from headrace.features.weight_update.pending import PendingUpdate
from headrace.runner.host import trim_heap


class UpdateTransaction:
    """Once spoiled it holds no tensors, but stays open: the rest of its calls must not apply one by one."""

    def __init__(self, update: PendingUpdate, patience: float) -> None:
        self._contents: PendingUpdate | str = update  # or what spoiled it
        self._patience = patience
        self._expiry = self._start_timer()

    @property
    def holds_tensors(self) -> bool:
        contents = self._contents
        return isinstance(contents, PendingUpdate) and len(contents) > 0

    def spoil(self, cause: str) -> None:
        self._expiry.cancel()
        if not isinstance(self._contents, str):
            self._contents = cause

    @contextmanager
    def call(self) -> Iterator[None]:
        self._expiry.cancel()
        try:
            yield
        except Exception as error:
            self.spoil(f"a call failed: {error}")
            raise
        self._expiry = self._start_timer()

    def update(self) -> PendingUpdate:
        """Raises if the bracket is spoiled."""
        self._expiry.cancel()
        contents = self._contents
        if isinstance(contents, str):
            raise UpdateError(f"the update that was begun is discarded, because {contents}; begin another")
        return contents

    def _start_timer(self) -> threading.Timer:
        timer = threading.Timer(self._patience, self._expire)
        timer.daemon = True
        timer.start()
        return timer

    def _expire(self) -> None:
        self.spoil(f"no call came for {self._patience:g} seconds")
        trim_heap()
