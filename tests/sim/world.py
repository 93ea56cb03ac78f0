"""One seeded run: a clock, clients, and the workers that they call."""

import random

from headrace.core.messages import Aborted
from headrace.scheduler.fairness import TURN_SAMPLES
from tests.sim.diffusion import BlockWorkload, DiffusionSide, in_blocks, random_algorithm
from tests.sim.hicache import FlakyHostCache
from tests.sim.hisparse import with_device_pool
from tests.sim.recurrent import has_recurrent_state, random_state_slots, with_state_pool
from tests.sim.worker import Worker
from tests.sim.workload import Workload, random_config, with_groups, with_many_batch_slots


def more_groups(seed):
    """Returns the windows of a model's cache groups after its first sliding window. 0 is full attention."""
    return [[33], [3], [0], [24, 0]][seed // 3 % 4] if seed % 3 == 2 else []


class World:
    """A run with one worker, which does both prefill and decode."""

    workload = Workload

    def __init__(self, seed, coverage):
        self.rng = rng = random.Random(seed)
        self.mask_rng = random.Random(f"masks {seed}")
        self.coverage = coverage
        self.now = 0.0
        self.origins = {}  # of every token, whichever worker sampled it
        self.fault_rate = rng.choice([0.0, 0.05, 0.3])
        self._arrival_rate = rng.choice([0.05, 0.15, 0.5])
        self._submitted = self._to_submit = 0
        self.windows = [rng.choice([1, 5, 16, 17, 18, 40]), *more_groups(seed)] if rng.random() < 0.4 else []
        self._seed, self.is_recurrent = seed, has_recurrent_state(seed)
        has_answer_window = seed % 7 == 3 and not (self.windows or self.is_recurrent)
        self.answer_window = [1, 2, 17, 20][seed // 7 % 4] if has_answer_window else 0
        self.host_cache = None  # shared by all workers, as a file backend is
        if rng.random() < 0.4:
            self.host_cache = FlakyHostCache(rng.choice([6, 200, 200]), lambda: rng.random() < self.fault_rate / 3)
        self.chain_rate = 0.3 if seed % 10 in (3, 4, 9) else 0.0
        self.is_crowded = seed % 16 in (2, 15)  # some of its calls are large enough to take turns
        self.workers = self._start_workers()
        self._workload = self.workload(rng, [worker.config.limits for worker in self.workers])

    def run(self, requests):
        """Returns how many requests it made: at least `requests`."""
        self._to_submit = 2 * requests if self.is_crowded else requests
        while self._submitted < self._to_submit:
            self.pass_time()
            self._step()
        self._come_to_rest()
        return self._submitted

    def clock(self):
        return self.now

    def stall(self):
        self.now += 70.0

    def pass_time(self):
        """Runs between steps, and again while each step is in flight."""
        self.now += self.rng.random()
        live, max_live = self._live(), 170 if self.is_crowded else 24
        if (
            self._submitted < self._to_submit
            and live < max_live
            and (not live or self.rng.random() < self._arrival_rate)
        ):
            if self.is_crowded and self.rng.random() < (0.15 if live > 5 else 0.6):
                specs = self._workload.large_call()
                self._route(specs)
                if len(specs) > TURN_SAMPLES and self.rng.random() < 0.5:  # so that two large calls share the batch
                    self._route(self._workload.large_call([(2, 40)]))
            elif self.chain_rate and self.rng.random() < self.chain_rate:
                specs = self._workload.chain()
                self.rng.choice(self.workers).chains.start(specs)
            else:
                specs = self._workload.call()
                self._route(specs)
            self._submitted += len(specs)
        for worker in self.workers:
            worker.pass_time()

    def ended(self, worker, reply):
        if not isinstance(reply.finish_info.reason, Aborted):
            self._workload.remember(reply.spec.prompt + reply.tokens)

    def _start_workers(self):
        if not (self.windows or self.answer_window or self.host_cache or self.is_recurrent) and self.rng.random() < 0.6:
            return [Worker(self, with_device_pool(self.rng, self._random_config()))]
        return [Worker(self, self._with_groups(self._random_config()))]

    def _with_groups(self, config):
        config = with_groups(self.rng, config, self.windows, self.answer_window)
        return with_state_pool(config, random_state_slots(self._seed, config)) if self.is_recurrent else config

    def _random_config(self):
        config = random_config(self.rng)
        return with_many_batch_slots(self.rng, config) if self.is_crowded else config

    def _route(self, specs):
        self.workers[0].submit(specs)

    def _live(self):
        return len(self.workers[0].live)

    def _step(self):
        return any([worker.step() for worker in self.workers])  # noqa: C419

    def _come_to_rest(self):
        self.fault_rate = 0.0
        for worker in self.workers:
            worker.resume()
        # Each step gives some request a token or a chunk, so this is far more than enough.
        for _ in range(200 * (self._live() + sum(worker.owed for worker in self.workers)) + 10):
            self.pass_time()
            if not (self._step() or self._live() or any(worker.owed for worker in self.workers)):
                break
        for worker in self.workers:
            worker.check_at_rest()


class BlockWorld(World):
    """A run whose worker has a diffusion model."""

    workload = BlockWorkload

    def _start_workers(self):
        self.host_cache, self.chain_rate = None, 0.0
        config = in_blocks(random_config(self.rng), self.rng.choice([2, 4, 4, 16, 32, 32]))
        return [Worker(self, config, DiffusionSide(random_algorithm(self.rng)))]
