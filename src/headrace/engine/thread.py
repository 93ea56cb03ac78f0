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
    def __init__(self, info: EngineInfo, make_loop: Callable[[Deliver], EngineLoop], deliver: Deliver) -> None:
        self.info = info
        self._ledger = PendingReplies(deliver)
        self._loop = make_loop(self._ledger.deliver)
        self._thread = threading.Thread(target=self._live, name="headrace-engine", daemon=True)
        self._thread.start()

    @property
    def failure(self) -> str | None:
        return self._ledger.failure.message if self._ledger.failure else None

    def send(self, message: Message) -> None:
        if self._ledger.enter(message):
            self._guarded(lambda: self._loop.handle(message))

    def close(self) -> None:
        if not self._ledger.failure:
            self.send(AbortReq(abort_all=True, reason=SHUTTING_DOWN))
            self._stop(SHUTTING_DOWN)
        self._thread.join()

    def wait(self) -> str:
        """Block until the engine stops, and say why it did."""
        self._thread.join()
        assert self.failure is not None
        return self.failure

    def _live(self) -> None:
        self._guarded(self._run)
        self._loop.close()

    def _run(self) -> None:
        while True:
            self._loop.changed.clear()
            if self._ledger.failure:
                return
            if not self._loop.turn():
                deadline = self._loop.next_deadline()
                timeout = None if deadline is None else min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
                self._loop.changed.wait(timeout)

    def _guarded(self, work: Callable[[], None]) -> None:
        """An error here is a bug in scheduling, after which no state can be trusted."""
        try:
            work()
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            logger.exception("The engine has stopped")
            self._stop(Aborted(f"The engine has stopped: {error!r}", 500))

    def _stop(self, reason: Aborted) -> None:
        try:
            self._ledger.fail(reason)
        finally:
            self._loop.changed.set()
            self._loop.stop()
