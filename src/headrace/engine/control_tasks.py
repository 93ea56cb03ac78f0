"""Runs control tasks, resuming each when what it waits for is ready."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Final

from msgspec import Struct

from headrace.core.control_task import ControlHandler, ControlTask, Until
from headrace.core.errors import HeadraceError
from headrace.core.messages import CommitReq, ControlCall, ControlReply
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

# How long `ControlTaskRunner.close` waits for work on other threads. That is long enough to load a model's weights. A
# download may take longer, but it is safe to abandon.
_CLOSING_SECONDS: Final = 60

Start = Callable[[Callable[[], Any]], Future[Any]]


class _RunningTask(Struct, eq=False):
    call: int
    task: ControlTask
    awaited: Until | Future[Any] | None = None  # what the task last yielded to wait for, or None before it starts


def start_in_thread(work: Callable[[], Any]) -> Future[Any]:
    """Runs `work` on a daemon thread, so that a trainer that never answers cannot keep the process from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="headrace-control", daemon=True).start()
    return future


def _failure_message(error: Exception) -> str:
    if not isinstance(error, HeadraceError):
        logger.exception("A control call failed")
    # The traceback's frames form a cycle with the error, and may hold a model's worth of memory.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return str(error) if isinstance(error, HeadraceError) else f"The call failed: {error!r}"


def _commit_result(call: CommitReq) -> Future[None]:
    result: Future[None] = Future()
    if call.refusal is None:
        result.set_result(None)
    else:
        result.set_exception(HeadraceError(call.refusal))
    return result


class ControlTaskRunner:
    """The `ControlPlugin` that runs control tasks, which are the generators of `core/control_task.py`.

    `handle` creates a task for a control call. The engine calls `take_replies` after every change, which resumes each
    task whose wait is over, until it yields again or ends. When a task's work on another thread ends, this class calls
    `wake`, so that the step loop runs and calls `take_replies` again.

    `replicated` is set under data parallelism. A task that yields `Until.REPLICAS_READY` then sends a reply with
    `staged` set, which says that this replica is ready. The task goes on when the service, having heard from every
    replica, sends a `CommitReq`.
    """

    def __init__(
        self,
        handlers: Sequence[ControlHandler],
        scheduler: Scheduler,
        wake: Callable[[], None],
        start: Start = start_in_thread,
        replicated: bool = False,
    ) -> None:
        self._replicated = replicated
        self._handlers = handlers
        self._scheduler = scheduler
        self._wake = wake
        self._start = start
        self._running_tasks: list[_RunningTask] = []
        # The tasks that yielded `Until.EXCLUSIVE`, in order. Only the first of them may go on.
        self._exclusive_queue: deque[_RunningTask] = deque()

    def handle(self, call: ControlCall) -> None:
        if isinstance(call, CommitReq):
            run = next(run for run in self._running_tasks if run.call == call.call)
            run.awaited = _commit_result(call)
            return
        tasks = (handler.task_for(call) for handler in self._handlers)
        self._running_tasks += [_RunningTask(call.call, task) for task in tasks if task]

    def take_replies(self) -> list[ControlReply]:
        replies = []
        while run := next(filter(self._is_due, self._running_tasks), None):
            if reply := self._resume(run):
                if not reply.staged:
                    self._retire(run)
                replies.append(reply)
        return replies

    def close(self) -> None:
        """Waits for the tasks' work on other threads.

        Python aborts if it exits while such a thread is inside a compute kernel.
        """
        wait([run.awaited for run in self._running_tasks if isinstance(run.awaited, Future)], _CLOSING_SECONDS)

    def _is_due(self, run: _RunningTask) -> bool:
        match run.awaited:
            case Until.EXCLUSIVE:
                return self._exclusive_queue[0] is run
            case Until.NO_STEP_IN_FLIGHT:
                return not self._scheduler.in_flight_steps
            case Until.REPLICAS_READY:
                return not self._replicated
        return run.awaited is None or run.awaited.done()

    def _resume(self, run: _RunningTask) -> ControlReply | None:
        """Runs a task up to its next yield. Returns a reply if the task has ended or is now staged."""
        done = run.awaited if isinstance(run.awaited, Future) else None
        try:
            if done and (failure := done.exception()):
                yielded = run.task.throw(failure)
            else:
                yielded = run.task.send(done.result() if done else None)
        except StopIteration as end:
            message, document = (end.value, b"") if isinstance(end.value, str) else end.value
            return ControlReply(run.call, True, message, document)
        except Exception as error:
            return ControlReply(run.call, False, _failure_message(error))
        if yielded is Until.REPLICAS_READY:
            run.awaited = yielded
            return ControlReply(run.call, True, "", staged=True) if self._replicated else None
        self._await(run, yielded)
        return None

    def _await(self, run: _RunningTask, yielded: Until | Callable[[], Any]) -> None:
        """Starts the work that a task has yielded, or begins its wait for a condition."""
        if not isinstance(yielded, Until):
            run.awaited = self._start(yielded)
            run.awaited.add_done_callback(lambda _: self._wake())
            return
        run.awaited = yielded
        if yielded is Until.NO_STEP_IN_FLIGHT:
            assert self._exclusive_queue[0] is run
            self._scheduler.steps_blocked = True
        elif run in self._exclusive_queue:  # Yielding `EXCLUSIVE` a second time unblocks the steps.
            self._let_steps_run()
        else:
            self._exclusive_queue.append(run)

    def _retire(self, run: _RunningTask) -> None:
        self._running_tasks.remove(run)
        if self._exclusive_queue and self._exclusive_queue[0] is run:
            self._exclusive_queue.popleft()
            self._let_steps_run()

    def _let_steps_run(self) -> None:
        self._scheduler.steps_blocked = False
        self._wake()
