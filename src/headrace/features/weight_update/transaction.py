"""An update transaction: several control calls whose tensors are applied together or not at all.

A `BeginUpdateReq` opens the transaction, and an `EndUpdateReq` applies it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.features.weight_update.incoming_tensors import UpdateError
from headrace.features.weight_update.pending import PendingUpdate
from headrace.runner.host import trim_heap


class UpdateTransaction:
    """Holds the pending update between a begin and an end. It fails if no call comes for `timeout` seconds.

    A failed transaction drops its tensors but stays open. Otherwise each of its remaining calls would be applied as an
    update of its own.
    """

    def __init__(self, update: PendingUpdate, timeout: float) -> None:
        self._contents: PendingUpdate | str = update  # the update, or the cause once the transaction has failed
        self._timeout = timeout
        self._expiry = self._start_timer()

    @property
    def holds_tensors(self) -> bool:
        contents = self._contents
        return isinstance(contents, PendingUpdate) and len(contents) > 0

    def fail(self, cause: str) -> None:
        self._expiry.cancel()
        if not isinstance(self._contents, str):
            self._contents = cause

    @contextmanager
    def call(self) -> Iterator[None]:
        """Wraps one call of the transaction. The timeout is suspended meanwhile, and an error fails the transaction."""
        self._expiry.cancel()
        try:
            yield
        except Exception as error:
            self.fail(f"a call failed: {error}")
            raise
        self._expiry = self._start_timer()

    def update(self) -> PendingUpdate:
        """Returns the pending update. Raises `UpdateError` if the transaction has failed."""
        self._expiry.cancel()
        contents = self._contents
        if isinstance(contents, str):
            raise UpdateError(f"the update that was begun is discarded, because {contents}; begin another")
        return contents

    def _start_timer(self) -> threading.Timer:
        timer = threading.Timer(self._timeout, self._expire)
        timer.daemon = True
        timer.start()
        return timer

    def _expire(self) -> None:
        self.fail(f"no call came for {self._timeout:g} seconds")
        trim_heap()
