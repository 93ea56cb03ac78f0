"""The scheduler: plans each step's batch of decodes and prefill chunks, and commits its result."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain

from msgspec import Struct, structs

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, FinishReason
from headrace.core.request import Request
from headrace.core.snapshot import Snapshot
from headrace.core.step import StepPlan, StepResult
from headrace.kv_cache.manager import KvCacheManager
from headrace.scheduler.admission import Admission
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.intake import Intake
from headrace.scheduler.lists import Lists
from headrace.scheduler.outbox import Clock, Outbox
from headrace.scheduler.output_tokens import append_output
from headrace.scheduler.plugin import FirstToken
from headrace.scheduler.plugin_set import PluginSet
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.scheduled_requests import schedule_decode, schedule_prefill
from headrace.scheduler.stats import SchedulerStats
from headrace.scheduler.timeouts import Deadlines, running_timeout, waiting_timeout


class InFlightStep(Struct):
    """A launched step. It names its requests by serial, because they may be gone when it ends."""

    number: int
    plan: StepPlan
    serials: list[int]  # the serial of each request in `plan.scheduled_reqs`
    prefill_tokens: int
    launched_at: float


class Scheduler:
    """Decides what each step computes, and applies each step's result to the requests.

    Every live request is in exactly one list. An ordinary request goes from `waiting` to `chunked` when it is admitted,
    to `prefill_launched` when its last prefill chunk is planned, and to `decoding` when that chunk is committed.
    Plugins may divert it to lists of their own. Outputs collect in `outbox`, which the caller empties.

    The caller must launch every plan, and later call `commit` or `fail` once for each, in launch order. The scheduler
    is not thread-safe, so `EngineLoop` holds a lock around every call.
    """

    def __init__(self, config: SchedulerConfig, clock: Clock) -> None:
        self.config = config
        self.plugins = PluginSet()
        self.paused = False
        # This is true while the device's memory is released. It halts steps as a pause does, but a `ContinueReq` does
        # not end it.
        self.asleep = False
        self.steps_blocked = False  # whether a control task is holding steps back, in order to change the model
        self.in_flight_steps: deque[InFlightStep] = deque()
        self.outbox = Outbox(clock, config.weight_version, self._on_finish)
        self.kv_cache = KvCacheManager(config.limits, config.prefix_cache, config.chat_markers)
        self.clock = clock
        self.stats = SchedulerStats()
        self.lists = Lists(self.outbox, self.kv_cache, config.policy)
        self.admission = Admission(config, self.lists, self.kv_cache, self.stats, self.plugins, clock)
        self.intake = Intake(config, self.lists, self.outbox, self.admission, self.plugins)
        self.deadlines = Deadlines(self.lists, clock)

    @property
    def halted(self) -> bool:
        return self.paused or self.asleep

    def request_lists(self) -> Mapping[ListKind, RequestList]:
        return self.lists.by_kind

    def add(self, reqs: Sequence[Request]) -> bool:
        """Queues the requests of one `SubmitReq`. Returns False if they were refused and got their final outputs."""
        queued = self.intake.add(reqs, self.halted)
        for req in reqs:
            self.stats.received(req)
            if queued and self.config.waiting_timeout and not self.intake.is_continuation(req):
                self.deadlines.start(req, waiting_timeout(self.config.waiting_timeout))
        return queued

    def abort(self, abort_req: AbortReq) -> None:
        for requests in self.request_lists().values():
            requests.abort(abort_req)
        for gate in self.plugins.queue_gates:
            gate.on_abort(abort_req)

    def flush(self) -> None:
        """Empties the prefix cache. Call this only while the scheduler is idle."""
        self.kv_cache.invalidate()
        for gate in self.plugins.queue_gates:
            gate.on_flush()

    def release_reply(self, serial: int, failure: Aborted | None) -> None:
        """Sends a withheld request's final output, with `failure` as its finish reason if one is given."""
        if (req := self.lists.withheld.get(serial)) and req.withheld:
            self.lists.withheld.leave(req)
            self.outbox.finish(req, failure or req.withheld.reason)

    def finish(self, req: Request, reason: FinishReason) -> None:
        """Ends a request whose answer is complete or cannot go on, and frees its KV."""
        requests = self.lists.of(req)
        if isinstance(reason, Aborted):
            requests.abort_one(req, reason)
            return
        if req.allocation:
            self.kv_cache.release(req, req.params.pin)
        if req.params.withhold:
            move([req], requests, self.lists.withheld)
            self.outbox.withhold(req, reason)
        else:
            requests.leave(req)
            self.outbox.finish(req, reason)

    def retract_all(self) -> None:
        for connector in self.plugins.kv_connectors:
            connector.retract_all()
        for req in self.lists.retractable():
            self.admission.retract(req)

    def set_weight_version(self, version: str) -> None:
        """Sets the weight version of the steps that are launched from now on."""
        self.outbox.weight_version = version

    def weights_changed(self, version: str | None) -> None:
        """Invalidates the prefix cache after a weight update. No step may be in flight.

        Running requests go on with the KV that they have, but no other request can reuse it.
        """
        assert not self.in_flight_steps
        for connector in self.plugins.kv_connectors:
            connector.on_kv_outdated()
        self.kv_cache.invalidate()
        if version is not None:
            self.set_weight_version(version)

    def is_idle(self) -> bool:
        """Returns whether no request needs the engine.

        While the scheduler is paused or asleep, only requests that hold KV count. Even when this returns True, a step
        may still be in flight for requests that have since ended.
        """
        busy = (kind for kind, requests in self.request_lists().items() if requests and kind.blocks_idle)
        return not any(kind.holds_kv or not self.halted for kind in busy)

    def plan(self) -> StepPlan | None:
        """Returns the next step's plan, or None if there is nothing to launch yet.

        Every decoding request gets one token. Chunked prefill then adds up to `chunked_prefill_size` prompt tokens.
        """
        strategy, observers = self.plugins.decode_strategy, self.plugins.step_observers
        strategy.allocate()
        for observer in observers:
            observer.before_plan()
        decoding_reqs = None if self.halted or self.steps_blocked else self._allocate_decode_slots()
        if decoding_reqs is None:
            return None
        plan = StepPlan(list(map(schedule_decode, decoding_reqs)), self.outbox.weight_version)
        serials = [req.serial for req in decoding_reqs]
        prefill_tokens = self._add_prefill_chunks(plan, serials)
        strategy.extend_plan(plan, serials)
        for observer in observers:
            observer.after_plan(plan, serials)
        if plan.is_empty:
            return None
        self.in_flight_steps.append(
            InFlightStep(self.kv_cache.step_launched(), plan, serials, prefill_tokens, self.clock())
        )
        self.stats.step_launched()
        return plan

    def commit(self, result: StepResult) -> None:
        """Applies the result of the oldest in-flight step."""
        in_flight, now = self.in_flight_steps.popleft(), self.clock()
        for observer in self.plugins.step_observers:
            observer.before_commit(in_flight.plan, in_flight.serials, result)
        self.plugins.decode_strategy.commit(in_flight.plan, in_flight.serials, result)
        generated = self._commit_requests(in_flight, result, now)
        self.kv_cache.remove_skipped_pages(chain.from_iterable(self.lists.stepped))
        self.kv_cache.step_ended(in_flight.number)
        self.stats.step_ended(in_flight.launched_at, now, in_flight.prefill_tokens, generated)

    def fail(self, reason: Aborted) -> None:
        """Handles an error in the oldest in-flight step: fails its requests, and discards KV that may depend on it."""
        in_flight = self.in_flight_steps.popleft()
        self.kv_cache.invalidate()
        for req in self._live_requests_of(in_flight):
            self.lists.of(req).abort_one(req, reason)
        # Later steps may read KV that the failed step should have written, so their requests must compute it again.
        for later in self.in_flight_steps:
            for req in self._live_requests_of(later):
                self.admission.retract(req)
        # The prefix cache hit of an unfinished prefill may also include pages of the failed step.
        for req in list(self.lists.chunked):
            self.admission.retract(req)
        for connector in self.plugins.kv_connectors:
            connector.on_kv_outdated()
        self.kv_cache.step_ended(in_flight.number)

    def snapshot(self) -> Snapshot:
        lists = {kind: requests.stats() for kind, requests in self.request_lists().items()}
        is_generating = not self.halted and any(self.lists.stepped)
        return Snapshot(
            lists=lists,
            pools=self.kv_cache.stats(),
            totals=structs.replace(self.stats.totals),
            max_running_requests=self.config.limits.max_running_requests,
            weight_version=self.outbox.weight_version,
            paused=self.halted,
            retracted_requests=self.lists.resuming,
            tokens_per_second=self.stats.tokens_per_second if is_generating else 0.0,
            recent_cache_hit_rate=self.stats.recent_cache_hit_rate,
            step_started_at=self.in_flight_steps[0].launched_at if self.in_flight_steps else None,
            asleep=self.asleep,
        )

    def _allocate_decode_slots(self) -> list[Request] | None:
        """Allocates a KV slot for each decoding request, preempting and retracting as needed.

        Returns those requests, or None if an in-flight step must end first. No request is retracted while a step is in
        flight: the request's pages would stay in use until the step ends, and requests that finish in that step may
        free enough pages anyway.
        """
        victims = self.admission.preemption_victims()
        while True:
            if victims and self.in_flight_steps:
                return None
            for req in victims:
                self.admission.retract(req)
            # A request is left out if an in-flight step is already sampling the final token that `max_new_tokens`
            # allows, or if its grammar mask is not ready.
            decoding_reqs = [
                req
                for requests in (self.lists.decoding, self.lists.prefill_launched)
                for req in requests
                if req.scheduled + 1 < req.max_length and not req.awaits_mask
            ]
            if self.in_flight_steps and any(req.needs_last_token for req in decoding_reqs):
                return None
            if self.kv_cache.allocate_for_decode(decoding_reqs):
                return decoding_reqs
            victims = [self.admission.retraction_victim()]

    def _add_prefill_chunks(self, plan: StepPlan, serials: list[int]) -> int:
        """Adds prefill chunks until the token budget is spent or a prompt has to wait. Returns their token count."""
        budget = full_budget = self.config.limits.chunked_prefill_size
        while budget and (req := self._next_prefill()):
            size = self.kv_cache.allocate_for_extend(req, budget)
            for limit in self.plugins.chunk_limits:
                # Once one limit has returned 0, the others are not asked.
                size = size and limit.limit_chunk(req, size, plan)
            if not size:
                break
            scheduled_req = schedule_prefill(req, size)
            self.kv_cache.cache_pages(req)
            if not self.plugins.decode_strategy.take_request(req) and req.scheduled == len(req.tokens):
                move([req], self.lists.chunked, self.lists.prefill_launched)
            plan.scheduled_reqs.append(scheduled_req)
            serials.append(req.serial)
            budget -= len(scheduled_req.tokens)
            if self.kv_cache.recurrent and req.scheduled < len(req.tokens):
                break  # The next chunk needs this one's final state, so the two cannot share a step.
        return full_budget - budget

    def _next_prefill(self) -> Request | None:
        """Returns the request to prefill next: an unfinished one, one that a connector gives back, or a new one."""
        if req := next(iter(self.lists.chunked), None):
            return req
        strategy, connectors = self.plugins.decode_strategy, self.plugins.kv_connectors
        for connector in connectors:
            if req := connector.resume_prefill():
                return req
        while req := self.admission.admit_next():
            if self.config.running_timeout and not req.num_retractions:
                self.deadlines.start(req, running_timeout(self.config.running_timeout))
            if not (strategy.take_request(req) or any(connector.take_admitted(req) for connector in connectors)):
                break
        return req

    def _commit_requests(self, in_flight: InFlightStep, result: StepResult, now: float) -> int:
        """Commits each request's result, and returns the number of generated tokens.

        The loop runs for every generated token, so it keeps what it needs in local variables.
        """
        version, errors, logprobs, generated = in_flight.plan.weight_version, result.errors, result.logprobs, 0
        lists, find_decoding, report = self.lists, self.lists.decoding.get, self.outbox.report
        strategy = self.plugins.decode_strategy
        uses_draft_tokens = strategy.uses_draft_tokens
        for index, (serial, scheduled_req) in enumerate(
            zip(in_flight.serials, in_flight.plan.scheduled_reqs, strict=True)
        ):
            decoding_req = find_decoding(serial)
            req = decoding_req or lists.prefill_launched.get(serial) or lists.chunked.get(serial)
            if req is None or req.allocation is None or req.allocation.serial != scheduled_req.allocation:
                continue  # a plugin owns the request, or it ended or was retracted while the step ran
            req.computed = scheduled_req.start + len(scheduled_req.tokens)
            if index in errors:
                lists.of(req).abort_one(req, Aborted(errors[index], 500))
                continue
            if not decoding_req and not self._commit_chunk(req, result, index, version, now):
                continue
            known = len(req.tokens)
            reason = append_output(req, result.tokens[index], version)
            added = len(req.tokens) - known
            generated += added
            if index in logprobs:
                req.logprobs += logprobs[index][:added]
            if uses_draft_tokens and decoding_req:
                strategy.commit_drafts(req, scheduled_req, added)
            if reason is not None:
                self.finish(req, reason)
            elif not added:
                self._compute_last_position_again(req)
            elif known + added >= req.next_report:
                report(req)
        return generated

    def _compute_last_position_again(self, req: Request) -> None:
        """Handles a step that gave a request no token."""
        if self.kv_cache.can_rewind:
            req.computed = req.scheduled = len(req.tokens) - 1
        else:
            # A recurrent state has absorbed that position already, so the request resumes from a checkpoint.
            self.admission.retract(req)

    def _commit_chunk(self, req: Request, result: StepResult, index: int, version: str, now: float) -> bool:
        """Commits a prefill chunk. Returns whether it was the last one and the request goes on to decode."""
        connectors = self.plugins.kv_connectors
        req.prompt_logprobs += result.prompt_logprobs.get(index, ())
        if req.computed < len(req.tokens):
            for connector in connectors:
                connector.on_chunk_computed(req)
            return False
        req.embedding = result.embeddings.get(index, b"")
        if req.first_token_at is None:
            req.first_token_at = now
        for observer in self.plugins.request_observers:
            observer.on_prefill_done(req)
        first_token = FirstToken(result.tokens[index], result.logprobs.get(index, []), version)
        if any(connector.take_prefilled(req, first_token) for connector in connectors):
            return False
        requests = self.lists.decoding
        for connector in connectors:
            requests = connector.decode_list(req, requests)
        move([req], self.lists.prefill_launched, requests)
        return True

    def _on_finish(self, req: Request, reason: FinishReason) -> None:
        for observer in self.plugins.request_observers:
            observer.on_finish(req, reason)

    def _live_requests_of(self, in_flight: InFlightStep) -> list[Request]:
        """Returns the step's requests that have neither ended nor been retracted since it was launched."""
        found = zip(map(self.lists.find, in_flight.serials), in_flight.plan.scheduled_reqs, strict=True)
        return [
            req
            for req, scheduled_req in found
            if req and req.allocation and req.allocation.serial == scheduled_req.allocation
        ]
