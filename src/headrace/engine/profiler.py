"""The step profiler: records each step's duration and batch size as a Chrome trace."""

from typing import Final

import msgspec
from msgspec import Struct

from headrace.core.messages import ControlCall, ControlReply, StartProfileReq, StopProfileReq
from headrace.core.step import LaunchedStep, StepPlan, StepResult, StepRunner
from headrace.scheduler.outbox import Clock

MAX_TRACED_STEPS: Final = 100_000


class _Slice(Struct):
    """An event of the Chrome trace format, which Perfetto opens. Times are in microseconds."""

    name: str
    ts: float
    dur: float
    tid: int  # the track; steps that are in flight together overlap, so they go on separate tracks
    args: dict[str, int]
    ph: str = "X"
    pid: int = 0


class _Trace(Struct):
    """A profile that is being recorded, for the `StartProfileReq` whose number is `call`."""

    call: int
    to_skip: int
    steps: int
    slices: list[_Slice] = []


class _TracedStep(Struct):
    step: LaunchedStep
    slice: _Slice
    trace: _Trace
    clock: Clock

    def result(self) -> StepResult:
        result = self.step.result()
        self.slice.dur = self.clock() * 1e6 - self.slice.ts
        self.trace.slices.append(self.slice)
        return result


class StepProfiler:
    """Wraps a `StepRunner` to time its steps. It is also the `ControlPlugin` that starts and stops a profile."""

    def __init__(self, runner: StepRunner, clock: Clock) -> None:
        self.max_in_flight = runner.max_in_flight
        self._runner = runner
        self._clock = clock
        self._launches = 0
        self._trace: _Trace | None = None
        self._replies: list[ControlReply] = []

    def launch(self, plan: StepPlan) -> LaunchedStep:
        if (trace := self._trace) is None:
            return self._runner.launch(plan)
        if trace.to_skip:
            trace.to_skip -= 1
            return self._runner.launch(plan)
        tokens = sum(len(scheduled_req.tokens) for scheduled_req in plan.scheduled_reqs)
        sizes = {
            "requests": len(plan.scheduled_reqs),
            "tokens": tokens,
            "draft_tokens": sum(len(scheduled_req.draft_tokens) for scheduled_req in plan.scheduled_reqs),
            "context_tokens": tokens + sum(scheduled_req.start for scheduled_req in plan.scheduled_reqs),
        }
        self._launches += 1
        if plan.encoder_inputs:
            name = "encode"
        elif tokens == len(plan.scheduled_reqs):
            name = "decode"
        else:
            name = "prefill"
        event = _Slice(name, self._clock() * 1e6, 0.0, self._launches % self.max_in_flight, sizes)
        return _TracedStep(self._runner.launch(plan), event, trace, self._clock)

    def handle(self, call: ControlCall) -> None:
        match call:
            case StartProfileReq() if self._trace is None:
                self._trace = _Trace(call.call, call.skip, min(call.steps or MAX_TRACED_STEPS, MAX_TRACED_STEPS))
            case StartProfileReq():
                self._replies.append(ControlReply(call.call, False, "A profile is already being taken."))
            case StopProfileReq() if self._trace is not None:
                self._end(self._trace)
                self._replies.append(ControlReply(call.call, True, "The profile has ended."))
            case StopProfileReq():
                self._replies.append(ControlReply(call.call, False, "No profile is being taken."))

    def take_replies(self) -> list[ControlReply]:
        if self._trace and len(self._trace.slices) >= self._trace.steps:
            self._end(self._trace)
        replies, self._replies = self._replies, []
        return replies

    def _end(self, trace: _Trace) -> None:
        self._trace = None
        document = msgspec.json.encode({"traceEvents": trace.slices[: trace.steps]})
        self._replies.append(ControlReply(trace.call, True, "The profile has ended.", document))
