"""Plans steps and commits their results."""

from collections import deque
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import Aborted, AbortReq, FinishReason
from headrace.core.request import Request
from headrace.core.snapshot import Snapshot
from headrace.core.step import Segment, StepPlan, StepResult
from headrace.scheduler.admission import Admission
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.intake import Intake
from headrace.scheduler.kv_versions import KvVersions
from headrace.scheduler.lists import Lists
from headrace.scheduler.memory import Memory, lease_of
from headrace.scheduler.meter import Meter
from headrace.scheduler.openings import Openings
from headrace.scheduler.outbox import Clock, Outbox
from headrace.scheduler.progress import extend
from headrace.scheduler.request_list import RequestList, move
from headrace.scheduler.segments import decode_segment, prefill_segment
from headrace.scheduler.timeouts import Deadlines, running_timeout, waiting_timeout


class Flight(Struct):
    """A launched step. It names its requests by serial, because they may be gone when it ends."""

    number: int
    plan: StepPlan
    serials: list[int]  # for each segment
    prefill_tokens: int
    launched_at: float


class Scheduler:
    """Every `plan` is launched, and is later answered, in order, by one `commit` or one `fail`."""

    def __init__(self, config: SchedulerConfig, clock: Clock) -> None:
        self.config = config
        self.paused = False
        self.asleep = False  # the device's memory is released; like a pause, but `continue` does not end it
        self.held = False  # something is about to change between two steps
        self.flights: deque[Flight] = deque()
        self.outbox = Outbox(clock, config.weight_version)
        self.memory = Memory(config)
        self._clock = clock
        self._meter = Meter()
        self._kv_versions = KvVersions() if config.prefill_spans else None
        self._openings = Openings(config, self.memory.cache, self._meter) if config.most_guesses else None
        self._lists = Lists(self.outbox, self.memory, config.policy)
        self._admission = Admission(config, self._lists, self.memory, self._meter, clock)
        self.intake = Intake(config, self._lists, self.outbox, self._admission)
        self.deadlines = Deadlines(self._lists, clock)

    @property
    def halted(self) -> bool:
        return self.paused or self.asleep

    def request_lists(self) -> Mapping[ListKind, RequestList]:
        return self._lists.by_kind

    def add(self, reqs: Sequence[Request]) -> bool:
        """False if the requests were refused, and have been answered."""
        queued = self.intake.add(reqs, self.halted)
        for req in reqs:
            self._meter.received(req)
            if queued and self.config.waiting_timeout:
                self.deadlines.start(req, waiting_timeout(self.config.waiting_timeout))
        return queued

    def abort(self, order: AbortReq) -> None:
        for requests in self.request_lists().values():
            requests.abort(order)

    def settle(self, serial: int, failure: Aborted | None) -> None:
        if (req := self._lists.withheld.get(serial)) and req.withheld:
            self._lists.withheld.leave(req)
            self.outbox.finish(req, failure or req.withheld.reason)

    def retract_all(self) -> None:
        for req in self._lists.running():
            self._admission.retract(req)

    def relabel(self, version: str) -> None:
        """Stamp the steps that are launched from now on."""
        self.outbox.weight_version = version

    def weights_changed(self, version: str | None) -> None:
        """No step is in flight. Running requests go on with the KV that they have, but nobody else gets it."""
        assert not self.flights
        self.memory.invalidate()
        if version is not None:
            self.relabel(version)

    def is_idle(self) -> bool:
        """While paused, requests without KV do not count. A step may still be in flight for some that left."""
        busy = (kind for kind, requests in self.request_lists().items() if requests and kind.blocks_idle)
        return not any(kind.load is Load.RUNNING or not self.halted for kind in busy)

    def plan(self) -> StepPlan | None:
        """A token for every decoder, then a budget of prompt tokens. None if there is nothing to launch yet."""
        decoders = None if self.halted or self.held else self._make_room()
        if decoders is None:
            return None
        segments = list(map(decode_segment, decoders))
        serials = [req.serial for req in decoders]
        budget = self.config.limits.chunked_prefill_size
        while budget and (req := next(iter(self._lists.chunked), None) or self._admit_next()):
            if self.config.whole_prompts and len(req.tokens) > budget:
                break  # it opens the next step
            segments.append(self._prefill(req, budget))
            serials.append(req.serial)
            budget -= len(segments[-1].tokens)
        if not segments:
            return None
        plan = StepPlan(segments, self.outbox.weight_version)
        if self._openings:
            self._openings.offer(plan, decoders)
        prefill_tokens = self.config.limits.chunked_prefill_size - budget
        self.flights.append(Flight(self.memory.step_launched(), plan, serials, prefill_tokens, self._clock()))
        self._meter.step_launched()
        return plan

    def commit(self, result: StepResult) -> None:
        flight, now = self.flights.popleft(), self._clock()
        version, errors, logprobs, generated = flight.plan.weight_version, result.errors, result.logprobs, 0
        find_decoding, report, decoding = self._lists.decoding.get, self.outbox.report, ListKind.DECODING
        if self._kv_versions:
            self._kv_versions.stamp(flight.plan)
        for index, (serial, segment) in enumerate(zip(flight.serials, flight.plan.segments, strict=True)):
            req = find_decoding(serial) or self._lists.find(serial)
            if req is None or req.lease is None or req.lease.serial != segment.lease:
                continue  # it ended or was retracted while the step ran
            req.computed = segment.start + len(segment.tokens)
            if index in errors:
                self._lists.of(req).abort_one(req, Aborted(errors[index], 500))
                continue
            if req.owner is not decoding and not self._commit_prefill(req, result, index, now):
                continue
            known = len(req.tokens)
            reason = extend(req, result.tokens[index], version)
            added = len(req.tokens) - known
            generated += added
            if index in logprobs:
                req.logprobs += logprobs[index][:added]
            if self._openings and index < len(flight.plan.openings):
                self._openings.close(req, segment, added)
            if reason is not None:
                self._finish(req, reason)
            elif not added:
                req.computed = req.scheduled = known - 1  # no token came, so its last position runs again
            elif known + added >= req.next_report:
                report(req)
        self.memory.step_ended(flight.number)
        self._meter.step_ended(flight.launched_at, now, flight.prefill_tokens, generated)

    def fail(self, reason: Aborted) -> None:
        """The oldest step raised. Its requests fail, and nothing is built on the KV that it left."""
        flight = self.flights.popleft()
        self.memory.invalidate()
        for req in self._still_in(flight):
            self._lists.of(req).abort_one(req, reason)
        for later in self.flights:
            for req in self._still_in(later):
                self._admission.retract(req)
        self.memory.step_ended(flight.number)

    def snapshot(self) -> Snapshot:
        lists = {kind: requests.stats() for kind, requests in self.request_lists().items()}
        is_generating = not self.halted and self._lists.count(Load.RUNNING) > 0
        return Snapshot(
            lists=lists,
            pool=self.memory.stats(),
            totals=structs.replace(self._meter.totals),
            max_running_requests=self.config.limits.max_running_requests,
            weight_version=self.outbox.weight_version,
            paused=self.halted,
            retracted_requests=self._lists.waiting.retracted,
            tokens_per_second=self._meter.tokens_per_second if is_generating else 0.0,
            recent_cache_hit_rate=self._meter.recent_cache_hit_rate,
            step_started_at=self.flights[0].launched_at if self.flights else None,
            asleep=self.asleep,
        )

    def _make_room(self) -> list[Request] | None:
        """The decoders of the next step, each with a slot for its token. None if a step must end first.

        Nobody is retracted under a launched step: that would free nothing until it ends, and its
        end may free enough.
        """
        victims = self._admission.preemption_victims()
        while True:
            if victims and self.flights:
                return None
            for req in victims:
                self._admission.retract(req)
            decoders = [
                req
                for requests in (self._lists.decoding, self._lists.prefill_launched)
                for req in requests
                if req.scheduled + 1 < req.max_length
            ]
            if self.flights and any(req.constraint for req in decoders):
                return None  # a mask needs the token before it
            if self._admission.grow(decoders):
                return decoders
            victims = [self._admission.retraction_victim()]

    def _admit_next(self) -> Request | None:
        req = self._admission.admit_next()
        if req and self.config.running_timeout and not req.num_retractions:
            self.deadlines.start(req, running_timeout(self.config.running_timeout))
        return req

    def _prefill(self, req: Request, budget: int) -> Segment:
        segment = prefill_segment(req, budget)
        # Shared as soon as they are planned, so requests that arrive together compute a prefix once.
        self.memory.cache.publish(lease_of(req), req.tokens, req.scheduled)
        if req.scheduled == len(req.tokens):
            move([req], self._lists.chunked, self._lists.prefill_launched)
        return segment

    def _commit_prefill(self, req: Request, result: StepResult, index: int, now: float) -> bool:
        """Whether that was its last chunk."""
        req.prompt_logprobs += result.prompt_logprobs.get(index, ())
        if req.computed < len(req.tokens):
            return False
        move([req], self._lists.prefill_launched, self._lists.decoding)
        if self._kv_versions:
            req.prefill_spans = self._kv_versions.spans(lease_of(req).pages, req.prompt_length)
        req.embedding = result.embeddings.get(index, b"")
        if req.first_token_at is None:
            req.first_token_at = now
        return True

    def _finish(self, req: Request, reason: FinishReason) -> None:
        if isinstance(reason, Aborted):
            self._lists.decoding.abort_one(req, reason)
            return
        self.memory.release(req, req.spec.pin)
        if req.spec.withhold:
            move([req], self._lists.decoding, self._lists.withheld)
            self.outbox.withhold(req, reason)
        else:
            self._lists.decoding.leave(req)
            self.outbox.finish(req, reason)

    def _still_in(self, flight: Flight) -> list[Request]:
        found = zip(map(self._lists.find, flight.serials), flight.plan.segments, strict=True)
        return [req for req, segment in found if req and req.lease and req.lease.serial == segment.lease]
