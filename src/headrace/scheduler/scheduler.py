"""Plans steps and commits their results."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain

from msgspec import Struct, structs

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, FinishReason
from headrace.core.request import Request
from headrace.core.snapshot import Snapshot
from headrace.core.step import StepPlan, StepResult
from headrace.scheduler.admission import Admission
from headrace.scheduler.answer_window import AnswerWindowManager
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.intake import Intake
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import KvCacheManager
from headrace.scheduler.outbox import Clock, Outbox
from headrace.scheduler.output_tokens import extend
from headrace.scheduler.plugin import FirstToken, Plugin
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduled_requests import schedule_decode, schedule_prefill
from headrace.scheduler.stats import SchedulerStats
from headrace.scheduler.timeouts import Deadlines, running_timeout, waiting_timeout
from headrace.scheduler.window_memory import SlidingWindowManager


class InFlightStep(Struct):
    """A launched step. It names its requests by serial, because they may be gone when it ends."""

    number: int
    plan: StepPlan
    serials: list[int]  # for each segment
    prefill_tokens: int
    launched_at: float


def _memory_for(config: SchedulerConfig) -> KvCacheManager:
    if config.limits.answer_window:
        return AnswerWindowManager(config)
    return SlidingWindowManager(config) if config.limits.window else KvCacheManager(config)


class Scheduler:
    """Every `plan` is launched, and is later answered, in order, by one `commit` or one `fail`."""

    def __init__(self, config: SchedulerConfig, clock: Clock, memory: KvCacheManager | None = None) -> None:
        self.config = config
        self.plugins: list[Plugin] = []  # filled before the first request, and empty for ordinary serving
        self.paused = False
        self.asleep = False  # the device's memory is released; like a pause, but `continue` does not end it
        self.held = False  # something is about to change between two steps
        self.in_flight_steps: deque[InFlightStep] = deque()
        self.outbox = Outbox(clock, config.weight_version, self._ended)
        self.memory = memory or _memory_for(config)
        self.clock = clock
        self.meter = SchedulerStats()
        self.lists = Lists(self.outbox, self.memory, config.policy)
        self.admission = Admission(config, self.lists, self.memory, self.meter, self.plugins, clock)
        self.intake = Intake(config, self.lists, self.outbox, self.admission, self.plugins)
        self.deadlines = Deadlines(self.lists, clock)

    @property
    def halted(self) -> bool:
        return self.paused or self.asleep

    def request_lists(self) -> Mapping[ListKind, RequestList]:
        return self.lists.by_kind

    def add(self, reqs: Sequence[Request]) -> bool:
        """False if the requests were refused, and have been answered."""
        queued = self.intake.add(reqs, self.halted)
        for req in reqs:
            self.meter.received(req)
            if queued and self.config.waiting_timeout and not self.intake.continues(req):
                self.deadlines.start(req, waiting_timeout(self.config.waiting_timeout))
        return queued

    def abort(self, order: AbortReq) -> None:
        for requests in self.request_lists().values():
            requests.abort(order)
        for plugin in self.plugins:
            plugin.aborted(order)

    def flush(self) -> None:
        """Only while it is idle."""
        self.memory.invalidate()
        for plugin in self.plugins:
            plugin.flushed()

    def settle(self, serial: int, failure: Aborted | None) -> None:
        if (req := self.lists.withheld.get(serial)) and req.withheld:
            self.lists.withheld.leave(req)
            self.outbox.finish(req, failure or req.withheld.reason)

    def finish(self, req: Request, reason: FinishReason) -> None:
        """Its answer is complete, or cannot go on."""
        requests = self.lists.of(req)
        if isinstance(reason, Aborted):
            requests.abort_one(req, reason)
            return
        if req.allocation:
            self.memory.release(req, req.spec.pin)
        if req.spec.withhold:
            move([req], requests, self.lists.withheld)
            self.outbox.withhold(req, reason)
        else:
            requests.leave(req)
            self.outbox.finish(req, reason)

    def retract_all(self) -> None:
        for plugin in self.plugins:
            plugin.retract_all()
        for req in self.lists.retractable():
            self.admission.retract(req)

    def relabel(self, version: str) -> None:
        """Stamp the steps that are launched from now on."""
        self.outbox.weight_version = version

    def weights_changed(self, version: str | None) -> None:
        """No step is in flight. Running requests go on with the KV that they have, but nobody else gets it."""
        assert not self.in_flight_steps
        for plugin in self.plugins:
            plugin.kv_outdated()
        self.memory.invalidate()
        if version is not None:
            self.relabel(version)

    def is_idle(self) -> bool:
        """While paused, requests without KV do not count. A step may still be in flight for some that left."""
        busy = (kind for kind, requests in self.request_lists().items() if requests and kind.blocks_idle)
        return not any(kind.holds_kv or not self.halted for kind in busy)

    def plan(self) -> StepPlan | None:
        """A token for every decoder, then a budget of prompt tokens. None if there is nothing to launch yet."""
        for plugin in self.plugins:
            plugin.planning()
        decoders = None if self.halted or self.held else self._make_room()
        if decoders is None:
            return None
        plan = StepPlan(list(map(schedule_decode, decoders)), self.outbox.weight_version)
        serials = [req.serial for req in decoders]
        prefill_tokens = self._add_prompts(plan, serials)
        for plugin in self.plugins:
            plugin.planned(plan, serials)
        if plan.is_empty:
            return None
        self.in_flight_steps.append(
            InFlightStep(self.memory.step_launched(), plan, serials, prefill_tokens, self.clock())
        )
        self.meter.step_launched()
        return plan

    def commit(self, result: StepResult) -> None:
        in_flight, now = self.in_flight_steps.popleft(), self.clock()
        for plugin in self.plugins:
            plugin.committing(in_flight.plan, in_flight.serials, result)
        generated = self._commit_segments(in_flight, result, now)
        self.memory.slide(chain.from_iterable(self.lists.stepped))
        self.memory.step_ended(in_flight.number)
        self.meter.step_ended(in_flight.launched_at, now, in_flight.prefill_tokens, generated)

    def fail(self, reason: Aborted) -> None:
        """The oldest step raised. Its requests fail, and nothing is built on the KV that it left."""
        in_flight = self.in_flight_steps.popleft()
        self.memory.invalidate()
        for req in self._still_in(in_flight):
            self.lists.of(req).abort_one(req, reason)
        for later in self.in_flight_steps:
            for req in self._still_in(later):
                self.admission.retract(req)
        for req in list(self.lists.chunked):  # its prefix hit may have been that step's work
            self.admission.retract(req)
        for plugin in self.plugins:
            plugin.kv_outdated()
        self.memory.step_ended(in_flight.number)

    def snapshot(self) -> Snapshot:
        lists = {kind: requests.stats() for kind, requests in self.request_lists().items()}
        is_generating = not self.halted and any(self.lists.stepped)
        return Snapshot(
            lists=lists,
            pool=self.memory.stats(),
            totals=structs.replace(self.meter.totals),
            max_running_requests=self.config.limits.max_running_requests,
            weight_version=self.outbox.weight_version,
            paused=self.halted,
            retracted_requests=self.lists.resuming,
            tokens_per_second=self.meter.tokens_per_second if is_generating else 0.0,
            recent_cache_hit_rate=self.meter.recent_cache_hit_rate,
            step_started_at=self.in_flight_steps[0].launched_at if self.in_flight_steps else None,
            asleep=self.asleep,
            window_pool=self.memory.window_stats(),
            device_pool=self.memory.device_stats(),
        )

    def _make_room(self) -> list[Request] | None:
        """The decoders of the next step, each with a slot for its token. None if a step must end first.

        Nobody is retracted under a launched step: that would free nothing until it ends, and its
        end may free enough.
        """
        victims = self.admission.preemption_victims()
        while True:
            if victims and self.in_flight_steps:
                return None
            for req in victims:
                self.admission.retract(req)
            decoders = [
                req
                for requests in (self.lists.decoding, self.lists.prefill_launched)
                for req in requests
                if req.scheduled + 1 < req.max_length and not req.awaits_mask
            ]
            if self.in_flight_steps and any(req.needs_last_token for req in decoders):
                return None
            if self.memory.grow(decoders):
                return decoders
            victims = [self.admission.retraction_victim()]

    def _add_prompts(self, plan: StepPlan, serials: list[int]) -> int:
        """Chunks, until the budget is spent or a prompt has to wait. Returns how many tokens they have."""
        budget = whole = self.config.limits.chunked_prefill_size
        while budget and (req := self._next_prompt()):
            size = self.memory.extend(req, budget)
            for plugin in self.plugins:
                size = size and plugin.chunk_size(req, size, plan)
            if not size:
                break
            scheduled_req = schedule_prefill(req, size)
            self.memory.publish(req)
            if not any(plugin.takes_planned(req) for plugin in self.plugins) and req.scheduled == len(req.tokens):
                move([req], self.lists.chunked, self.lists.prefill_launched)
            plan.scheduled_reqs.append(scheduled_req)
            serials.append(req.serial)
            budget -= len(scheduled_req.tokens)
        return whole - budget

    def _next_prompt(self) -> Request | None:
        if req := next(iter(self.lists.chunked), None):
            return req
        for plugin in self.plugins:
            if req := plugin.returns_prompt():
                return req
        while req := self.admission.admit_next():
            if self.config.running_timeout and not req.num_retractions:
                self.deadlines.start(req, running_timeout(self.config.running_timeout))
            if not any(plugin.takes_admitted(req) for plugin in self.plugins):
                break
        return req

    def _commit_segments(self, in_flight: InFlightStep, result: StepResult, now: float) -> int:
        """Returns how many tokens were generated. This is the only loop that runs for each of them."""
        version, errors, logprobs, generated = in_flight.plan.weight_version, result.errors, result.logprobs, 0
        lists, find_decoder, report = self.lists, self.lists.decoding.get, self.outbox.report
        listeners = [plugin.decoded for plugin in self.plugins if type(plugin).decoded is not Plugin.decoded]
        for index, (serial, scheduled_req) in enumerate(
            zip(in_flight.serials, in_flight.plan.scheduled_reqs, strict=True)
        ):
            decoder = find_decoder(serial)
            req = decoder or lists.prefill_launched.get(serial) or lists.chunked.get(serial)
            if req is None or req.allocation is None or req.allocation.serial != scheduled_req.allocation:
                continue  # it is a plugin's, or it ended or was retracted while the step ran
            req.computed = scheduled_req.start + len(scheduled_req.tokens)
            if index in errors:
                lists.of(req).abort_one(req, Aborted(errors[index], 500))
                continue
            if not decoder and not self._commit_chunk(req, result, index, version, now):
                continue
            known = len(req.tokens)
            reason = extend(req, result.tokens[index], version)
            added = len(req.tokens) - known
            generated += added
            if index in logprobs:
                req.logprobs += logprobs[index][:added]
            if listeners and decoder:
                for decoded in listeners:
                    decoded(req, scheduled_req, added)
            if reason is not None:
                self.finish(req, reason)
            elif not added:
                req.computed = req.scheduled = known - 1  # no token came, so its last position runs again
            elif known + added >= req.next_report:
                report(req)
        return generated

    def _commit_chunk(self, req: Request, result: StepResult, index: int, version: str, now: float) -> bool:
        """Whether that was its last, and it goes on to decode."""
        req.prompt_logprobs += result.prompt_logprobs.get(index, ())
        if req.computed < len(req.tokens):
            for plugin in self.plugins:
                plugin.chunk_computed(req)
            return False
        req.embedding = result.embeddings.get(index, b"")
        if req.first_token_at is None:
            req.first_token_at = now
        draw = FirstToken(result.tokens[index], result.logprobs.get(index, []), version)
        if any(plugin.takes_computed(req, draw) for plugin in self.plugins):
            return False
        requests = self.lists.decoding
        for plugin in self.plugins:
            requests = plugin.list_for_decoder(req, requests)
        move([req], self.lists.prefill_launched, requests)
        return True

    def _ended(self, req: Request, reason: FinishReason) -> None:
        for plugin in self.plugins:
            plugin.ended(req, reason)

    def _still_in(self, in_flight: InFlightStep) -> list[Request]:
        found = zip(map(self.lists.find, in_flight.serials), in_flight.plan.scheduled_reqs, strict=True)
        return [
            req
            for req, scheduled_req in found
            if req and req.allocation and req.allocation.serial == scheduled_req.allocation
        ]
