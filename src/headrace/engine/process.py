"""An engine in a process of its own, where the API server's Python code cannot hold up a step through the GIL."""

import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from typing import Final

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import EngineInfo
from headrace.core.messages import SHUTTING_DOWN, Aborted, EngineUpdate, Message
from headrace.engine.channel import Channel, Failed, FromEngine, Launched, LogLine
from headrace.engine.handle import Deliver
from headrace.engine.pending_replies import PendingReplies
from headrace.engine.shared_fields import CompactSubmit, without_repeats

logger = logging.getLogger(__name__)

# The child is a plain subprocess. A `multiprocessing` child would import the caller's script, which would then need a
# main guard.
WORKER_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.engine.worker")


class ProcessEngine:
    """Runs the engine in a child process, whose program is `worker.py`.

    Messages go to the child over a `Channel`, and a reader thread delivers the updates that come back. If either
    process dies, the other sees their connection close. If the parent died, the child then exits. If the child died,
    the parent fails every open request.
    """

    def __init__(self, args: ModelArgs, deliver: Deliver, command: tuple[str, ...] = WORKER_COMMAND) -> None:
        self._pending = PendingReplies(deliver)
        self._launched: Future[EngineInfo] = Future()
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*command, str(theirs.fileno())], pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._channel: Channel[ModelArgs | Message | CompactSubmit, FromEngine] = Channel(self._connection, FromEngine)
        needs_key = args.disaggregation_mode != "null"  # A disaggregated worker authenticates KV transfers with it.
        self._channel.send(args if needs_key else args.without_keys())
        self._reader = threading.Thread(target=self._read, name="headrace-engine", daemon=True)
        self._reader.start()
        try:
            self.info = self._launched.result()
        except BaseException:
            self.close()
            raise

    @property
    def failure(self) -> str | None:
        return self._pending.failure.message if self._pending.failure else None

    def send(self, message: Message) -> None:
        if self._pending.enter(message):
            self._channel.send(without_repeats(message))

    def close(self) -> None:
        """Kills the process without waiting for a step, which may be stuck. It holds nothing that must be saved."""
        self._pending.fail(SHUTTING_DOWN)
        self.process.kill()
        self._reader.join()

    def _read(self) -> None:
        cause = None
        try:
            for message in self._channel:
                match message:
                    case EngineUpdate():
                        self._pending.deliver(message)
                    case LogLine():
                        logging.getLogger(message.name).log(message.level, "%s", message.message)
                    case Launched():
                        self._launched.set_result(message.info)
                    case Failed():
                        cause = message.message
        finally:
            self._end(cause)

    def _end(self, cause: str | None) -> None:
        with suppress(OSError):
            # Killing the process group also kills this machine's other ranks, even frozen ones.
            os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        cause = cause or f"The engine's process {how}."
        if not self._launched.done():
            self._launched.set_exception(LaunchError(cause))
        elif not self._pending.failure:
            logger.error("%s", cause)
        self._pending.fail(Aborted(cause, 500))
        self._channel.flush()
        self._connection.close()
