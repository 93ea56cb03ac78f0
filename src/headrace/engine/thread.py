"""An engine in a thread of this process."""

import logging
import threading
import time
from collections.abc import Callable

from headrace.core.info import EngineInfo
from headrace.core.messages import SHUTTING_DOWN, Aborted, AbortReq, Message
from headrace.engine.handle import Deliver
from headrace.engine.loop import EngineLoop
from headrace.engine.pending_replies import PendingReplies

logger = logging.getLogger(__name__)


class ThreadEngine:
    """Runs an `EngineLoop`'s steps on a thread of their own, which sleeps while there is nothing to do.

    `send` does not pass messages to that thread. It calls `EngineLoop.handle` directly, so a request joins the
    scheduler in the sender's thread. Updates come back through `PendingReplies`, which answers every open request if
    the engine stops.
    """

    def __init__(self, info: EngineInfo, make_loop: Callable[[Deliver], EngineLoop], deliver: Deliver) -> None:
        self.info = info
        self._pending = PendingReplies(deliver)
        self._loop = make_loop(self._pending.deliver)
        self._thread = threading.Thread(target=self._main, name="headrace-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        return self._pending.failure.message if self._pending.failure else None

    def send(self, message: Message) -> None:
        if self._pending.enter(message):
            self._guarded(lambda: self._loop.handle(message))

    def close(self) -> None:
        if not self._pending.failure:
            self.send(AbortReq(abort_all=True, reason=SHUTTING_DOWN))
            self._stop(SHUTTING_DOWN)
        self._thread.join()

    def wait(self) -> str:
        """Blocks until the engine stops, and returns the reason."""
        self._thread.join()
        assert self.failure is not None
        return self.failure

    def _main(self) -> None:
        self._guarded(self._run)
        self._loop.close()

    def _run(self) -> None:
        while True:
            # The event is cleared before looking for work, so that a change during the step is not missed.
            self._loop.changed.clear()
            if self._pending.failure:
                return
            if not self._loop.step():
                deadline = self._loop.next_deadline()
                timeout = None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                self._loop.changed.wait(timeout)

    def _guarded(self, work: Callable[[], None]) -> None:
        """Runs `work`, and stops the engine if it raises: after a bug in scheduling, no state can be trusted."""
        try:
            work()
        except BaseException as error:  # A panic in a Rust library is not an `Exception`.
            logger.exception("The engine has stopped")
            self._stop(Aborted(f"The engine has stopped: {error!r}", 500))

    def _stop(self, reason: Aborted) -> None:
        try:
            self._pending.fail(reason)
        finally:
            self._loop.changed.set()
            self._loop.stop()
