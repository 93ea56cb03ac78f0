"""The real engine loop, scheduler and cache, among a fake operator, fake compilers and faults."""

from concurrent.futures import Future
from functools import partial
from itertools import count

from headrace.core.cache_group import CacheKind
from headrace.core.errors import InvalidRequestError
from headrace.core.list_kind import ListKind
from headrace.core.messages import (
    Aborted,
    AbortReq,
    ContinueReq,
    ExpectReq,
    FlushReq,
    PauseReq,
    RefusedReq,
    ReleaseReplyReq,
    SetWeightVersionReq,
    SubmitReq,
    UnpinReq,
    WatchCacheReq,
)
from headrace.core.weight_messages import ReleaseMemoryReq, ResumeMemoryReq, UpdateFromDiskReq
from headrace.engine.control_tasks import ControlTaskRunner
from headrace.engine.loop import EngineLoop
from headrace.engine.plugins import install_plugins
from headrace.features.disaggregation.prefill import NO_DECODE_REQUEST
from headrace.features.disaggregation.rooms import PAIRING_TIMEOUT_SECONDS
from headrace.features.documents.parking import FLUSHED, Parking
from headrace.scheduler.intake import DISPLACED, QUEUE_FULL
from headrace.scheduler.invariants import check_invariants
from headrace.scheduler.scheduler import Scheduler
from tests.sim.coverage import Event
from tests.sim.diffusion import fakes_for
from tests.sim.documents import Chains
from tests.sim.drafting import speculating
from tests.sim.hicache import FakeHiCache
from tests.sim.hisparse import COPY_FAILED, FakeOffloads, HiSparseRunner
from tests.sim.masks import FakeMaskThreads
from tests.sim.model import BAD_LOGITS, GRAMMAR_GAVE_UP, FakeConstraint, stop_matcher_for
from tests.sim.network import LINK_LOST
from tests.sim.trainer import BAD_CHECKPOINT, Trainer
from tests.sim.workload import PINS

REQUESTS_PER_MESSAGE = 7  # so that a large call comes and goes in slices
BAD_GRAMMAR = "the grammar is bad"
HOOK_FAILED = Aborted("the hook failed", 500)
PAUSES = {"abort": Event.PAUSE_ABORT, "retract": Event.PAUSE_RETRACT, "in_place": Event.PAUSE_IN_PLACE}
RARE = (ListKind.HISPARSE_STAGING, ListKind.RESTORING, ListKind.WITHHELD, ListKind.PD_RETRACTED, ListKind.PD_HELD)
SETBACKS = {"retractions": Event.RETRACTION, "prefill_retries": Event.RETRY}
CAUSES = {
    "ended on its": Event.PEER_ENDED,
    NO_DECODE_REQUEST.message: Event.TIMEOUT,
    LINK_LOST: Event.LINK_LOST,
    "waited for more": Event.TIMEOUT,
    "ran for more": Event.TIMEOUT,
    "did not compile within": Event.TIMEOUT,
    "step failed: planted": Event.STEP_FAILURE,
    BAD_LOGITS: Event.STEP_FAILURE,
    BAD_GRAMMAR: Event.GRAMMAR_FAILURE,
    GRAMMAR_GAVE_UP: Event.GRAMMAR_FAILURE,
    COPY_FAILED: Event.COPY_FAILURE,
    DISPLACED.message: Event.DISPLACEMENT,
    FLUSHED.message: Event.FLUSH,
}


class Worker:
    """One simulated engine. `world` is its clock and hears of each finished request. `side` disaggregates it."""

    def __init__(self, world, config, side=None):
        self._world = world
        self._rng = rng = world.rng
        self._coverage = world.coverage
        self.config = config
        self.in_step = False
        split = config.limits.pools[-1].kind is CacheKind.HOST_OFFLOADED
        in_flight = 1 if config.max_draft_tokens or split else rng.choice([1, 2, 2])
        make_runner, make_checker = fakes_for(config.limits)
        self._runner = (HiSparseRunner if split else make_runner)(config.limits, in_flight)
        self._runner.origins = world.origins
        self._hicache = FakeHiCache(self._runner, world.host_cache)
        self._offloads = FakeOffloads(self._runner, lambda: rng.random() < world.fault_rate / 4)
        self._scheduler = scheduler = Scheduler(config, world.clock)
        hicache = world.host_cache and self._hicache.make_plugin(scheduler)
        self._parking = Parking(scheduler, lambda *_: rng.random() < 0.3) if world.chain_rate else None
        self._masks = FakeMaskThreads(world.mask_rng)
        install_plugins(
            scheduler,
            split and self._offloads.make_plugin(scheduler),
            self._parking,
            side and side.make_plugin(self._runner, scheduler),
            hicache,
            self._masks.make_plugin(scheduler, lambda: self._loop.changed.set()),
        )
        self._checker = make_checker(self._scheduler, self._runner, world.clock, side and side.role)
        self.live = self._checker.live
        self.chains = Chains(self._checker, self.submit, self.hang_up_on)
        self._compiles = []
        self._leaving = []  # large calls that are being aborted
        self._calls = count()
        self._unanswered_calls = {}
        self._excused = set()  # the requests that the event under way may abort, and must
        self._paused = False
        self._verdict = None
        self._released = False
        self._asleep = False
        self._faults = {
            self._abort: 5, self._disconnect: 5, self._abort_all: 0.5, self._pause: 2, self._flush: 2, self._relabel: 3,
            self._update: 2, self._sleep: 0.5, self._unpin: 1, world.stall: 0.5, self._watch: 0.2,
        }  # fmt: skip
        if side and side.role == "decode":
            self._faults[partial(self._pause, "retract")] = 8
        self._runner.during_step = self._pass_time_in_a_step
        self._runner.should_fail = lambda: rng.random() < self._world.fault_rate / 20
        self._runner.on_launch = self._check_not_paused
        if self._runner.max_in_flight == 1 and rng.random() < 0.3:
            self._runner.gives_no_token = lambda: rng.random() < 0.2
        self._trainer = Trainer(self._scheduler, self._runner, self.meet_every_list)
        plugin = ControlTaskRunner(
            [self._trainer], self._scheduler, lambda: self._loop.changed.set(), self._trainer.start
        )
        runner = speculating(self._runner, config, rng) if config.max_draft_tokens else self._runner
        self._loop = EngineLoop(
            self._scheduler, runner, stop_matcher_for, self._compile, self._deliver, world.clock, [plugin]
        )

        self._watch()

    @property
    def is_settled(self):
        """Whether the worker will do nothing more unless something comes from outside."""
        waits = self._paused or self._released or self._unanswered_calls or self._compiles or self._hicache.jobs
        return self._asleep and not (waits or self._offloads.jobs or self._masks.is_busy or self._loop.changed.is_set())

    @property
    def is_in_a_rare_state(self):
        """Faults are more frequent in these states, or a short run would not bring each fault to each list."""
        return any(self._checker.snapshot.lists[kind].requests for kind in RARE)

    @property
    def owed(self):
        return len(self.live) + len(self._unanswered_calls) + len(self.chains)

    def step(self):
        """Sleeps as the engine's thread does, so that a lost wake-up leaves a request stuck."""
        if self._asleep and not self._loop.changed.is_set():
            deadline = self._loop.next_deadline()
            if deadline is None or deadline > self._world.now:
                return False
        self._loop.changed.clear()
        self.in_step = True
        self._asleep = not self._loop.step()
        self.in_step = False
        return not self._asleep

    def _check_not_paused(self):
        assert not self._checker.snapshot.paused, "a step was launched during a pause"
        assert not self._trainer.is_writing, "a step was launched while the weights were written"
        self._checker.accounts.check_before_a_step()

    def resume(self):
        self._paused = False
        self._control(ContinueReq)
        self._wake()

    def check_at_rest(self):
        for pin in PINS:
            self._loop.handle(UnpinReq(pin))
        assert not self._unanswered_calls, "a control call was never answered"
        self._checker.check_at_rest()
        assert not (self._parking and self._parking.num_chains), "a chain was never forgotten"
        self._coverage[ListKind.DECODING, Event.DRAFT_ACCEPTED] += self._checker.snapshot.totals.accepted_drafts
        check_invariants(self._scheduler)

    def _pass_time_in_a_step(self):
        try:
            self._world.pass_time()
        except Exception as error:
            self._verdict = error  # the engine would mistake it for a failed step
            raise

    def pass_time(self):
        rng, live = self._rng, self.live
        if self._compiles and rng.random() < 0.3:
            self._finish_compile(*self._compiles.pop(rng.randrange(len(self._compiles))))
        if self._checker.snapshot.lists[ListKind.WITHHELD].requests and rng.random() < 0.3:
            serial = rng.choice([serial for serial, reply in live.items() if reply.withheld])
            self._loop.handle(ReleaseReplyReq(serial, HOOK_FAILED if rng.random() < self._world.fault_rate else None))
        if self._hicache.jobs and rng.random() < 0.15:
            self._hicache.finish_job(rng.randrange(len(self._hicache.jobs)))
        if self._offloads.jobs and rng.random() < 0.2:
            self._offloads.finish_job(rng.randrange(len(self._offloads.jobs)))
        self._masks.pass_time()
        self.chains.go_on(rng)
        if self._leaving:
            self._abort_a_slice(self._leaving.pop(0))
        if self._paused and rng.random() < 0.2:
            self._continue()
        if self._trainer.job and rng.random() < 0.5:
            self._trainer.finish_job()
        if self._released and rng.random() < 0.2:
            self._wake()
        if rng.random() < self._world.fault_rate:
            rng.choices(list(self._faults), list(self._faults.values()))[0]()
        elif self._world.fault_rate and self.is_in_a_rare_state and rng.random() < 0.4:
            rng.choices(list(self._faults), [min(weight, 2) for weight in self._faults.values()])[0]()

    def submit(self, specs):
        self.meet_every_list(Event.ARRIVAL)
        for start in range(0, len(specs), REQUESTS_PER_MESSAGE):
            part = specs[start : start + REQUESTS_PER_MESSAGE]
            for spec in part:
                self._checker.expect(spec)
                self._runner.poison(spec)
            self._loop.handle(SubmitReq(part))

    def expect(self, number, specs=()):
        self._loop.handle(ExpectReq(number, [spec.bootstrap for spec in specs]))

    def refuse(self, spec, reason):
        self._loop.handle(RefusedReq(spec.bootstrap, reason))

    def hang_up(self, rid):
        self._end(AbortReq(rid), Event.DISCONNECT, lambda spec: spec.rid == rid)

    def hang_up_on(self, chain):
        self._end(AbortReq(chain), Event.DISCONNECT, lambda spec: chain in spec.parents)

    def _abort(self):
        """Aborts by id, by a prefix of ids, or with an id that is empty or long gone."""
        rid = self._rng.choice([*(reply.spec.rid for reply in self._checker.live.values()), "", "r0"])
        if rid and self._rng.random() < 0.1:
            self._end(AbortReq(rid[:-1], prefix=True), Event.ABORT, lambda spec: spec.rid.startswith(rid[:-1]))
        else:
            self._end(AbortReq(rid), Event.ABORT, lambda spec: rid in (spec.rid, *spec.parents))

    def _disconnect(self):
        """Aborts a whole call, as when its client disconnects."""
        if live := list(self._checker.live.values()):
            call = self._rng.choice(live).spec.rid.split("_")[0]
            if len(self._samples_of(call)) > REQUESTS_PER_MESSAGE:
                self._abort_a_slice(call)
            else:
                self._end(AbortReq(call), Event.DISCONNECT, lambda spec: spec.rid.split("_")[0] == call)

    def _abort_a_slice(self, call):
        """The rest of the call goes on running until its next slice."""
        before = self._samples_of(call)
        self._excused = set(before)
        self._loop.handle(AbortReq(call, limit=REQUESTS_PER_MESSAGE))
        self._excused = set()
        left = self._samples_of(call)
        for kind in set(before.values()):
            waited = [serial for serial in before if before[serial] is kind]
            ended = sum(serial not in left for serial in waited)
            assert ended == min(len(waited), REQUESTS_PER_MESSAGE), f"a slice took {ended} of {len(waited)} in {kind}"
        if left:
            self._leaving.append(call)

    def _samples_of(self, call):
        return {serial: reply.was_in for serial, reply in self.live.items() if call in reply.spec.parents}

    def _abort_all(self):
        self._end(AbortReq(abort_all=True), Event.ABORT_ALL, lambda _: True)

    def _end(self, message, event, is_hit):
        hit = {serial: reply.was_in for serial, reply in self._checker.live.items() if is_hit(reply.spec)}
        self._coverage.update((kind, event) for kind in hit.values())
        self._excused = set(hit)
        self._loop.handle(message)
        survivors = [(serial, hit[serial]) for serial in hit if serial in self._checker.live]
        assert not survivors, f"{message} missed {survivors}"
        self._excused = set()

    def _pause(self, mode=None):
        mode = mode or self._rng.choice(list(PAUSES))
        self._paused = True
        call = self._call(PauseReq, mode)
        if mode == "abort":
            self._end(call, Event.PAUSE_ABORT, lambda _: True)
        else:
            self.meet_every_list(PAUSES[mode])
            self._loop.handle(call)

    def _continue(self):
        self.meet_every_list(Event.CONTINUE)
        self._paused = False
        self._control(ContinueReq)

    def _flush(self):
        self.meet_every_list(Event.FLUSH)
        self._control(FlushReq, self._rng.choice([0.0, 3.0]))

    def _relabel(self):
        self.meet_every_list(Event.VERSION_CHANGE)
        self._control(SetWeightVersionReq, self._rng.choice(["v1", "v2", "v3"]))

    def _update(self):
        path = self._rng.choice([BAD_CHECKPOINT, "good", "good"])
        self._control(UpdateFromDiskReq, path, self._rng.choice([None, "v1", "v2", "v3"]))

    def _sleep(self):
        self._released = True
        self._control(ReleaseMemoryReq, ("kv_cache",))

    def _wake(self):
        self.meet_every_list(Event.WAKE)
        self._released = False
        self._control(ResumeMemoryReq, ("kv_cache",))

    def _unpin(self):
        self.meet_every_list(Event.UNPIN)
        self._loop.handle(UnpinReq(self._rng.choice(PINS)))

    def _watch(self):
        self._control(WatchCacheReq)

    def _control(self, kind, *arguments):
        self._loop.handle(self._call(kind, *arguments))

    def _call(self, kind, *arguments):
        call = kind(next(self._calls), *arguments)
        self._unanswered_calls[call.call] = call
        return call

    def _compile(self, grammar, call=""):
        job = Future()
        if self._rng.random() < 0.3:
            self._finish_compile(job, grammar)
        else:
            if self._rng.random() < 0.5:
                job.set_running_or_notify_cancel()  # too late to cancel, so its result will come regardless
            self._compiles.append((job, grammar))
        return job

    def _finish_compile(self, job, grammar):
        if job.cancelled():
            return
        if self._rng.random() < self._world.fault_rate:
            job.set_exception(InvalidRequestError(BAD_GRAMMAR))
        else:
            job.set_result(FakeConstraint(grammar.text))

    def _deliver(self, update):
        if self._verdict:
            raise self._verdict
        checker = self._checker
        old, new = (checker.snapshot or update.snapshot).totals, update.snapshot.totals
        setbacks = [event for name, event in SETBACKS.items() if getattr(new, name) > getattr(old, name)]
        before = [(reply, reply.was_in) for reply in self.live.values()] if setbacks else []
        is_halted = (checker.snapshot or update.snapshot).paused or update.snapshot.paused
        for reply in checker.observe(update):
            self._account_for(reply, is_halted)
            self._world.ended(self, reply)
        for reply, kind in before:
            if kind and kind.holds_kv and not reply.was_in.holds_kv and not (reply.finish_info or reply.withheld):
                self._coverage.update((kind, event) for event in setbacks)
        for reply in update.replies:
            match self._unanswered_calls.pop(reply.call):
                case FlushReq() if reply.success:
                    assert not update.snapshot.pool.evictable, "a flush left pages in the cache"
                case UpdateFromDiskReq(model_path=path):
                    assert reply.success == (path != BAD_CHECKPOINT), reply.message

    def _account_for(self, reply, is_halted):
        """Checks that an aborted request had a cause, and counts that cause as covered."""
        reason = reply.finish_info.reason
        if not isinstance(reason, Aborted) or reply.spec.serial in self._excused or reason == HOOK_FAILED:
            return
        if reply.follows_its_chain:
            self._coverage.update((reply.was_in, event) for words, event in CAUSES.items() if words in reason.message)
        elif reason == QUEUE_FULL:
            assert self.config.max_queued_requests is not None and not reply.accepted
            assert not (reply.spec.link and reply.spec.link.index), "a chain was refused halfway"
        else:
            event = next((event for words, event in CAUSES.items() if words in reason.message), None)
            assert event, f"{reply.spec.rid} was aborted without a cause: {reason}"
            assert event is not Event.DISPLACEMENT or not reply.last.num_retractions
            assert event is not Event.FLUSH or (reply.was_in is ListKind.PARKED and is_halted)
            assert event is not Event.TIMEOUT or self._is_overdue(reply, reason.message), f"too early: {reason}"
            self._coverage[reply.was_in, event] += 1

    def _is_overdue(self, reply, message):
        if "ran for" in message:
            return self._world.now >= reply.admitted_at + self.config.running_timeout
        if message == NO_DECODE_REQUEST.message:
            return self._world.now >= reply.arrived_at + PAIRING_TIMEOUT_SECONDS
        if "waited for" in message:
            since = max(reply.arrived_at, reply.turn_came_at)
            return reply.admitted_at is None and self._world.now >= since + self.config.waiting_timeout
        return reply.was_in is ListKind.GRAMMAR

    def meet_every_list(self, event):
        self._coverage.update((kind, event) for kind, stats in self._checker.snapshot.lists.items() if stats.requests)
