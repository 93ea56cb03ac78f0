"""The real `MaskJobs` without its threads: a seeded generator decides which masks are ready in time."""

import math
import threading
from unittest.mock import patch

from headrace.scheduler import mask_jobs


class _ScriptedWait(threading.Condition):
    """Runs `meanwhile` in place of waiting."""

    def __init__(self, meanwhile):
        super().__init__()
        self._meanwhile = meanwhile

    def wait_for(self, predicate, timeout=None):
        self._meanwhile()
        return predicate()


class FakeMaskThreads:
    def __init__(self, rng):
        self._rng = rng
        self._punctuality = rng.choice([0.2, 0.6, 0.95])

    def make_plugin(self, scheduler, wake):
        self._jobs = jobs = mask_jobs.MaskJobs(scheduler, wake)
        jobs._queues = []  # so that it starts no thread
        jobs._changed = _ScriptedWait(self._work_while_a_step_waits)
        return jobs

    @property
    def is_busy(self):
        return bool(self._jobs._calls)

    def pass_time(self):
        if self.is_busy and self._rng.random() < 0.5:
            self._compute_one()

    def _work_while_a_step_waits(self):
        while self._jobs._awaited_calls and self._rng.random() < self._punctuality:
            self._compute_one()

    def _compute_one(self):
        jobs = self._jobs
        queues = jobs._quick_calls, jobs._slow_calls, jobs._checking_calls
        queue = self._rng.choice([queue for queue in queues if not queue.empty()])
        slow_seconds = -1 if self._rng.random() < 0.1 else math.inf  # so that no run depends on the real clock
        with patch.object(mask_jobs, "SLOW_SECONDS", slow_seconds):
            jobs._take_turn(queue.get(), may_check=queue is jobs._checking_calls)
