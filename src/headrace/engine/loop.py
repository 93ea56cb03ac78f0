"""The engine's step loop: plan, launch, commit."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from headrace.core.messages import (
    Aborted,
    AbortReq,
    EngineUpdate,
    ExpectReq,
    GenerateReq,
    Message,
    RefusedReq,
    ReleaseReplyReq,
    SubmitReq,
    UnpinReq,
)
from headrace.core.request import Request
from headrace.core.sampling import StopMatch, StopMatcher
from headrace.core.step import LaunchedStep, StepPlan, StepResult, StepRunner
from headrace.engine.controls import ControlPlugin, Controls
from headrace.engine.grammar_jobs import CompileGrammar, GrammarJobs
from headrace.engine.handle import Deliver
from headrace.scheduler.outbox import Clock
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


class MakeStopMatcher(Protocol):
    def __call__(self, params: GenerateReq, /) -> StopMatcher | None: ...


class _LazyStopMatcher:
    """Builds the real matcher at the first token, so that a request costs little while it waits."""

    __slots__ = ("_make", "_matcher", "_params")

    def __init__(self, make: MakeStopMatcher, params: GenerateReq) -> None:
        self._make = make
        self._params = params
        self._matcher: StopMatcher | None = None

    def feed(self, token: int) -> StopMatch | None:
        self._matcher = self._matcher or self._make(self._params)
        return self._matcher.feed(token) if self._matcher else None


class _FailedLaunch:
    """A step whose launch raised. It raises again when collected, after the steps that were launched before it."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def result(self) -> StepResult:
        raise self._error


class EngineLoop:
    """Drives a scheduler and a runner. One thread calls `step`, and any thread calls `handle`.

    There is no message queue: `handle` applies a message to the scheduler in the caller's own thread. The scheduler is
    locked only to plan, to commit and to handle a message, never while the model runs. An arrival or an abort therefore
    takes effect, and shows in the snapshot, in the middle of a step.

    Each of those locked sections ends by passing an `EngineUpdate` to `deliver`. That is how all output leaves the
    engine. `deliver` therefore runs under the lock, on whichever thread holds it.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: StepRunner,
        make_stop_matcher: MakeStopMatcher,
        compile_grammar: CompileGrammar,
        deliver: Deliver,
        clock: Clock,
        control_plugins: Sequence[ControlPlugin] = (),
        changed: threading.Event | None = None,
        closers: Sequence[Callable[[], None]] = (),
    ) -> None:
        # The thread that calls `step` sleeps on this event while idle. Whatever may give it work sets the event.
        self.changed = changed or threading.Event()
        self._scheduler = scheduler
        self._runner = runner
        self._make_stop_matcher = make_stop_matcher
        self._deliver = deliver
        self._clock = clock
        self._closers = closers
        self._lock = threading.Lock()
        self._launched: deque[LaunchedStep] = deque()
        self._controls = Controls(scheduler, control_plugins, clock)
        self._grammars = GrammarJobs(scheduler, compile_grammar, self.changed.set)
        self._fault: BaseException | None = None
        self._publish()
        # A plugin may wrap the runner. The innermost one is the `LoadedModel`, which forwards to `ModelRunner`.
        for plugin in scheduler.plugins.lifecycles:
            self._runner = plugin.start(self._runner, self._wake_plugins)

    def step(self) -> bool:
        """Launches a step, commits one, or both. Returns False if there was nothing to do."""
        if self._fault:
            raise self._fault
        with self._lock_then_publish():
            self._grammars.collect()
            self._scheduler.deadlines.expire()
            self._advance_plugins()
            retractions = self._scheduler.stats.totals.retractions
            plan = self._scheduler.plan()
            has_retracted = self._scheduler.stats.totals.retractions != retractions
        if plan:
            self._launched.append(self._launch(plan))
            # If the runner can overlap steps, the next one is planned before this one's result is awaited.
            if len(self._launched) < self._runner.max_in_flight:
                return True
        if not self._launched:
            # The plugins arrange the queues before a plan, so only the next plan can act on a retraction in this one.
            return has_retracted
        self._collect(self._launched.popleft())
        return True

    def handle(self, message: Message) -> None:
        """Applies a message to the scheduler in the caller's thread, and then wakes the thread that runs steps."""
        with self._lock_then_publish():
            match message:
                case SubmitReq():
                    self._submit(message.requests)
                case AbortReq():
                    self._scheduler.abort(message)
                case ReleaseReplyReq():
                    self._scheduler.release_reply(message.serial, message.failure)
                case RefusedReq():
                    self._scheduler.intake.refused(message.bootstrap, message.reason)
                case ExpectReq():
                    for gate in self._scheduler.plugins.queue_gates:
                        gate.on_expected(message.number, message.bootstraps)
                case UnpinReq():
                    self._scheduler.kv_cache.unpin(message.pin)
                case _:
                    self._controls.add(message)
        self.changed.set()

    def stop(self) -> None:
        """Tells the plugins that the engine has stopped. A step may still be running."""
        for plugin in self._scheduler.plugins.lifecycles:
            plugin.stop()

    def next_deadline(self) -> float | None:
        """Returns the time at which `step` will have work even if nothing else changes."""
        with self._lock:
            deadlines = (self._scheduler.deadlines.next, self._controls.next_deadline)
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    def close(self) -> None:
        """Releases the engine's resources. Call this after the last step."""
        with self._lock:
            for close in self._closers:
                close()
            for plugin in self._scheduler.plugins.lifecycles:
                plugin.close()

    def _submit(self, requests: list[GenerateReq]) -> None:
        reqs: list[Request] = []
        now = self._clock()
        for params in requests:
            has_text_stop = params.stop.strings or params.stop.regexes
            matcher = _LazyStopMatcher(self._make_stop_matcher, params) if has_text_stop else None
            # The samples of one prompt share a list of tokens while they wait, which saves memory when `n` is large.
            is_sibling = (
                reqs and reqs[-1].params.prompt is params.prompt and reqs[-1].params.mm_items == params.mm_items
            )
            reqs.append(Request(params, now, matcher, reqs[-1].tokens if is_sibling else None))
        if self._scheduler.add(reqs):
            for req in reqs:
                if req.params.grammar and req.owner:
                    self._grammars.start(req, req.params.grammar)

    def _advance_plugins(self) -> None:
        for plugin in self._scheduler.plugins.lifecycles:
            plugin.advance()

    def _wake_plugins(self) -> None:
        """Runs every plugin's `advance` in the calling thread. Plugins get this method as their `wake`.

        A plugin's thread calls it after an event such as a message from a peer worker, which is then handled without
        waiting for the running step to end.
        """
        try:
            with self._lock_then_publish():
                self._advance_plugins()
        except BaseException as error:
            self._fault = error  # The next `step` raises this, which stops the engine.
        self.changed.set()

    def _launch(self, plan: StepPlan) -> LaunchedStep:
        try:
            return self._runner.launch(plan)
        except Exception as error:
            return _FailedLaunch(error)

    def _collect(self, step: LaunchedStep) -> None:
        """Waits for a launched step without the lock, and then commits its result or fails its requests."""
        try:
            result = step.result()
        except Exception as error:
            logger.exception("A step failed, and its requests with it")
            with self._lock_then_publish():
                self._scheduler.fail(Aborted(f"The model step failed: {error}", 500))
        else:
            with self._lock_then_publish():
                self._scheduler.commit(result)

    @contextmanager
    def _lock_then_publish(self) -> Iterator[None]:
        """Locks the scheduler for the `with` block, and delivers what the block changed before unlocking."""
        with self._lock:
            yield
            self._publish()

    def _publish(self) -> None:
        """Empties the outbox, and delivers its contents with a new snapshot and the control replies that are due."""
        replies = self._controls.advance()
        accepted, outputs = self._scheduler.outbox.drain()
        kv_events = self._scheduler.kv_cache.tree.take_events()
        self._deliver(EngineUpdate(self._scheduler.snapshot(), accepted, outputs, replies, kv_events))
