"""The real engine loop over the simulator's fake model, which a test advances step by step."""

from concurrent.futures import Future
from itertools import count

from msgspec import structs

from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.messages import ChainLink, GenerateReq, SetWeightVersionReq, SubmitReq
from headrace.core.sampling import Sampler, StopRule
from headrace.core.weight_messages import UpdateFromDiskReq
from headrace.engine.control_tasks import ControlTaskRunner
from headrace.engine.loop import EngineLoop
from headrace.engine.plugins import install_plugins
from headrace.engine.profiler import StepProfiler
from headrace.features.documents.parking import Parking
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.invariants import check_invariants
from headrace.scheduler.scheduler import Scheduler
from tests.sim.diffusion import fakes_for
from tests.sim.drafting import FakeDraftModel, speculator
from tests.sim.hicache import FakeHiCache
from tests.sim.hisparse import FakeOffloads, HiSparseRunner
from tests.sim.model import POISON, stop_matcher_for
from tests.sim.recurrent import with_state_pool
from tests.sim.trainer import Trainer


def tokens(length, stem=0):
    """Returns a prompt. Prompts with the same `stem` are prefixes of each other, and others share nothing."""
    return [(stem + position * (stem + 1)) % POISON for position in range(length)]


def generate_req(serial, prompt, new, **fields):
    spec = GenerateReq(serial, f"r{serial}", prompt, Sampler(seed=serial), StopRule(new), stream_interval=1)
    return structs.replace(spec, **fields)


def _at_once(work):
    job = Future()
    job.set_result(work())
    return job


class Rig:
    """An engine whose every update goes through the simulator's checker and the invariant check."""

    def __init__(
        self,
        pool=1024,
        batch_slots=8,
        chunk=64,
        in_flight=1,
        side=None,
        window=0,
        window_pool=0,
        host_cache=None,
        **config,
    ):
        self.now = 0.0
        self.ended = []
        self.control_replies = []
        self.compiles = []
        device, answer_window = config.pop("device_pool", 0), config.pop("answer_window", 0)
        pools = [PoolSpec(pool, CacheKind.ANSWER_WINDOW, answer_window) if answer_window else PoolSpec(pool)]
        pools += [PoolSpec(window_pool, CacheKind.SLIDING_WINDOW, window)] if window else []
        pools += [PoolSpec(device, CacheKind.HOST_OFFLOADED, 16)] if device else []
        state_slots = config.pop("state_slots", 0)
        limits = Limits(1024 if answer_window else pool, tuple(pools), batch_slots, chunk, block=config.pop("block", 0))
        settings = SchedulerConfig(limits, **config)
        settings = with_state_pool(settings, state_slots) if state_slots else settings
        limits = settings.limits
        make_runner, make_checker = fakes_for(limits)
        self.runner = (HiSparseRunner if device else make_runner)(limits, in_flight, settings.weight_version)
        self.hicache = FakeHiCache(self.runner, host_cache)
        self.offloads = FakeOffloads(self.runner)
        self.scheduler = scheduler = Scheduler(settings, self._clock)
        hicache = host_cache and self.hicache.make_plugin(scheduler)
        self._features = []
        self.add_plugins(
            device and self.offloads.make_plugin(scheduler), side and side.make_plugin(self.runner, scheduler), hicache
        )
        self._checker = make_checker(self.scheduler, self.runner, self._clock, side and side.role)
        self._serials = count()
        profiler = StepProfiler(self.runner, self._clock)
        plugins = [
            profiler,
            ControlTaskRunner([Trainer(self.scheduler, self.runner)], self.scheduler, lambda: None, _at_once),
        ]
        self.draft_model = FakeDraftModel(self.runner, limits)
        runner = speculator(profiler, limits, self.draft_model) if config.get("max_draft_tokens") else profiler
        loop = EngineLoop(self.scheduler, runner, stop_matcher_for, self._compile, self._deliver, self._clock, plugins)
        self.send, self.step = loop.handle, loop.step

    @property
    def snapshot(self):
        return self._checker.snapshot

    def submit(self, prompt, new=4, **fields):
        return self.submit_call(1, prompt, new, **fields)[0]

    def submit_call(self, samples, prompt, new=4, **fields):
        return self.submit_specs([generate_req(next(self._serials), prompt, new, **fields) for _ in range(samples)])

    def add_plugins(self, *features):
        """Call this before the first request. A plugin that is added after the rig was built is not started."""
        self._features += features
        install_plugins(self.scheduler, *self._features)

    def park_chains(self, has_encoded=lambda *_: True):
        self.add_plugins(Parking(self.scheduler, has_encoded))

    def submit_link(self, index, prompt, new=4, budget=1000, chain="chain", **fields):
        return self.submit(prompt, new, parents=(chain,), link=ChainLink(chain, index, budget), **fields)

    def submit_specs(self, specs):
        replies = [self._checker.expect(spec) for spec in specs]
        self.send(SubmitReq(specs))
        return replies

    def relabel(self, version):
        self.runner.version = version
        self.send(SetWeightVersionReq(-1, version))

    def change_weights(self, version):
        """Lets the steps in flight end first."""
        self.send(UpdateFromDiskReq(-1, "good", version))
        while self.scheduler.steps_blocked:
            self.step()

    def steps(self, count):
        for _ in range(count):
            self.step()

    def run(self):
        while self.step() or self.hicache.jobs or self.offloads.jobs:
            for copies in (self.hicache, self.offloads):
                if copies.jobs:
                    copies.finish_job()

    def finish(self):
        """Run to the end, and check that nothing is left behind."""
        self.run()
        self._checker.check_at_rest()

    def _clock(self):
        return self.now

    def _compile(self, grammar, call):
        self.compiles.append(Future())
        return self.compiles[-1]

    def _deliver(self, update):
        self.ended += self._checker.observe(update)
        self.control_replies += update.replies
        check_invariants(self.scheduler)
