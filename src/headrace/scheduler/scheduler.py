"""Plans steps and commits their results."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from msgspec import Struct, structs

from headrace.core.images import Picture, overlapping
from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, FinishReason
from headrace.core.request import Request
from headrace.core.snapshot import Snapshot
from headrace.core.step import Segment, StepPlan, StepResult
from headrace.scheduler.admission import Admission
from headrace.scheduler.backing import Backing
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
from headrace.scheduler.role import Draw, Role
from headrace.scheduler.segments import decode_segment, prefill_segment
from headrace.scheduler.timeouts import Deadlines, running_timeout, waiting_timeout
from headrace.scheduler.window_memory import WindowMemory

MakeRole = Callable[["Scheduler"], Role]
HasEncoded = Callable[[Sequence[Picture], int], bool]  # whether the runner has their rows, from this epoch of the cache
MakeBacking = Callable[["Scheduler"], Backing]


class Flight(Struct):
    """A launched step. It names its requests by serial, because they may be gone when it ends."""

    number: int
    plan: StepPlan
    serials: list[int]  # for each segment
    prefill_tokens: int
    launched_at: float


class Scheduler:
    """Every `plan` is launched, and is later answered, in order, by one `commit` or one `fail`."""

    def __init__(
        self,
        config: SchedulerConfig,
        clock: Clock,
        make_role: MakeRole | None = None,
        has_encoded: HasEncoded = lambda *_: True,
        make_backing: MakeBacking | None = None,
    ) -> None:
        self.config = config
        self._has_encoded = has_encoded
        self.paused = False
        self.asleep = False  # the device's memory is released; like a pause, but `continue` does not end it
        self.held = False  # something is about to change between two steps
        self.flights: deque[Flight] = deque()
        self.outbox = Outbox(clock, config.weight_version)
        self.memory = WindowMemory(config) if config.limits.window else Memory(config)
        self.clock = clock
        self.meter = Meter()
        self.kv_versions = KvVersions() if config.prefill_spans else None
        self._openings = Openings(config, self.memory, self.meter) if config.most_guesses else None
        self.lists = Lists(self.outbox, self.memory, config.policy)
        self.role = make_role(self) if make_role else Role(self.lists)
        self.backing = make_backing(self) if make_backing else Backing()
        self.admission = Admission(config, self.lists, self.memory, self.meter, self.role, self.backing, clock)
        self.intake = Intake(config, self.lists, self.outbox, self.admission, self.role)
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
            if queued and self.config.waiting_timeout:
                self.deadlines.start(req, waiting_timeout(self.config.waiting_timeout))
        return queued

    def abort(self, order: AbortReq) -> None:
        for requests in self.request_lists().values():
            requests.abort(order)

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
        if req.lease:
            self.memory.release(req, req.spec.pin)
        if req.spec.withhold:
            move([req], requests, self.lists.withheld)
            self.outbox.withhold(req, reason)
        else:
            requests.leave(req)
            self.outbox.finish(req, reason)

    def retract_all(self) -> None:
        self.role.retract_all()
        for req in self.lists.retractable():
            self.admission.retract(req)

    def relabel(self, version: str) -> None:
        """Stamp the steps that are launched from now on."""
        self.outbox.weight_version = version

    def weights_changed(self, version: str | None) -> None:
        """No step is in flight. Running requests go on with the KV that they have, but nobody else gets it."""
        assert not self.flights
        for req in list(self.lists.restoring):
            self.admission.retract(req)
        self.memory.invalidate()
        if version is not None:
            self.relabel(version)

    def is_idle(self) -> bool:
        """While paused, requests without KV do not count. A step may still be in flight for some that left."""
        busy = (kind for kind, requests in self.request_lists().items() if requests and kind.blocks_idle)
        return not any(kind.holds_kv or not self.halted for kind in busy)

    def plan(self) -> StepPlan | None:
        """A token for every decoder, then a budget of prompt tokens. None if there is nothing to launch yet."""
        self.role.arrange()
        decoders = None if self.halted or self.held else self._make_room()
        if decoders is None:
            return None
        segments = list(map(decode_segment, decoders))
        serials = [req.serial for req in decoders]
        budget = self.config.limits.chunked_prefill_size
        encode: Sequence[Picture] = ()
        while budget and (req := next(iter(self.lists.chunked), None) or self._admit_next()):
            room = self.memory.extend(req, budget)
            if room < (len(req.tokens) if self.config.whole_prompts else 1):
                break  # it opens the next step
            if encode := self._awaited_pictures(req, room):
                break
            segments.append(self._prefill(req, room))
            serials.append(req.serial)
            budget -= len(segments[-1].tokens)
        if not (segments or encode):
            return None
        plan = StepPlan(segments, self.outbox.weight_version, encode=encode)
        if self._openings:
            self._openings.offer(plan, decoders)
        prefill_tokens = self.config.limits.chunked_prefill_size - budget
        self.flights.append(Flight(self.memory.step_launched(), plan, serials, prefill_tokens, self.clock()))
        self.meter.step_launched()
        self.backing.planned(plan, serials)
        return plan

    def commit(self, result: StepResult) -> None:
        flight, now = self.flights.popleft(), self.clock()
        version, errors, logprobs, generated = flight.plan.weight_version, result.errors, result.logprobs, 0
        find_decoding, report, decoding = self.lists.decoding.get, self.outbox.report, ListKind.DECODING
        if self.kv_versions:
            self.kv_versions.stamp(flight.plan)
        for index, (serial, segment) in enumerate(zip(flight.serials, flight.plan.segments, strict=True)):
            req = find_decoding(serial) or self.lists.find(serial)
            if req is None or req.lease is None or req.lease.serial != segment.lease:
                continue  # it ended or was retracted while the step ran
            req.computed = segment.start + len(segment.tokens)
            if index in errors:
                self.lists.of(req).abort_one(req, Aborted(errors[index], 500))
                continue
            if req.owner is not decoding and not self._commit_prefill(req, result, index, version, now):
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
                self.finish(req, reason)
            elif not added:
                req.computed = req.scheduled = known - 1  # no token came, so its last position runs again
            elif known + added >= req.next_report:
                report(req)
        self.memory.slide(chain(self.lists.decoding, self.lists.prefill_launched, self.lists.chunked))
        self.memory.step_ended(flight.number)
        self.meter.step_ended(flight.launched_at, now, flight.prefill_tokens, generated)

    def fail(self, reason: Aborted) -> None:
        """The oldest step raised. Its requests fail, and nothing is built on the KV that it left."""
        flight = self.flights.popleft()
        self.memory.invalidate()
        for req in self._still_in(flight):
            self.lists.of(req).abort_one(req, reason)
        for later in self.flights:
            for req in self._still_in(later):
                self.admission.retract(req)
        for req in [*self.lists.chunked, *self.lists.restoring]:  # their prefix hits may have been that step's work
            self.admission.retract(req)
        self.memory.step_ended(flight.number)

    def snapshot(self) -> Snapshot:
        lists = {kind: requests.stats() for kind, requests in self.request_lists().items()}
        is_generating = not self.halted and bool(
            self.lists.decoding or self.lists.chunked or self.lists.prefill_launched
        )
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
            step_started_at=self.flights[0].launched_at if self.flights else None,
            asleep=self.asleep,
            window_pool=self.memory.window_stats(),
        )

    def _make_room(self) -> list[Request] | None:
        """The decoders of the next step, each with a slot for its token. None if a step must end first.

        Nobody is retracted under a launched step: that would free nothing until it ends, and its
        end may free enough.
        """
        victims = self.admission.preemption_victims()
        while True:
            if victims and self.flights:
                return None
            for req in victims:
                self.admission.retract(req)
            decoders = [
                req
                for requests in (self.lists.decoding, self.lists.prefill_launched)
                for req in requests
                if req.scheduled + 1 < req.max_length
            ]
            if self.flights and any(req.constraint for req in decoders):
                return None  # a mask needs the token before it
            if self.memory.grow(decoders):
                return decoders
            victims = [self.admission.retraction_victim()]

    def _admit_next(self) -> Request | None:
        if restored := self.backing.next_restored():
            return restored
        while req := self.admission.admit_next():
            if self.config.running_timeout and not req.num_retractions:
                self.deadlines.start(req, running_timeout(self.config.running_timeout))
            if not (self.role.takes_admitted(req) or self.backing.takes_admitted(req)):
                break
        return req

    def _awaited_pictures(self, req: Request, tokens: int) -> Sequence[Picture]:
        """All that its next chunk shows, if any is still to be encoded. Those under a prefix hit never are."""
        shown = overlapping(req.spec.pictures, req.scheduled, req.scheduled + tokens)
        return () if not shown or self._has_encoded(shown, self.memory.cache.epoch) else shown

    def _prefill(self, req: Request, budget: int) -> Segment:
        segment = prefill_segment(req, budget)
        self.memory.publish(req)
        if req.scheduled == len(req.tokens):
            move([req], self.lists.chunked, self.lists.prefill_launched)
        return segment

    def _commit_prefill(self, req: Request, result: StepResult, index: int, version: str, now: float) -> bool:
        """Whether that was its last chunk, and it goes on to decode."""
        req.prompt_logprobs += result.prompt_logprobs.get(index, ())
        if req.computed < len(req.tokens):
            self.role.chunk_computed(req)
            return False
        move([req], self.lists.prefill_launched, self.lists.decoding)
        req.embedding = result.embeddings.get(index, b"")
        if req.first_token_at is None:
            req.first_token_at = now
        spans = self.kv_versions.spans(lease_of(req).pages, req.prompt_length) if self.kv_versions else None
        if self.role.takes_draw(req, Draw(result.tokens[index], result.logprobs.get(index, []), version, spans)):
            return False
        req.prefill_spans = spans
        return True

    def _still_in(self, flight: Flight) -> list[Request]:
        found = zip(map(self.lists.find, flight.serials), flight.plan.segments, strict=True)
        return [req for req, segment in found if req and req.lease and req.lease.serial == segment.lease]
