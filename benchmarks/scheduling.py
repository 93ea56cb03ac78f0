"""Time in the scheduler for one decode step of 256 streams, behind queues of several lengths."""

import statistics
import time

from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.messages import GenerateReq
from headrace.core.request import Request
from headrace.core.sampling import Sampler, StopRule
from headrace.core.step import StepResult
from headrace.scheduler.config import Policy, SchedulerConfig
from headrace.scheduler.scheduler import Scheduler

RUNNING = 256
STEPS = 400


def step_microseconds(waiting: int, policy: Policy) -> float:
    """Returns the median time of `plan` and `commit`, with a snapshot after each. Every request streams every token."""
    limits = Limits(4096, (PoolSpec(RUNNING * 1024),), RUNNING, chunked_prefill_size=RUNNING * 128)
    scheduler = Scheduler(SchedulerConfig(limits, policy=policy, preemption_threshold=10), time.monotonic)
    for serial in range(RUNNING + waiting):
        prompt = [serial] * (64 + serial % 16)
        stop = StopRule(2 * STEPS, token_ids=frozenset({0}))
        scheduler.add([Request(GenerateReq(serial, f"r{serial}", prompt, Sampler(), stop, stream_interval=1), 0.0)])
    result = StepResult([[7]] * RUNNING)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        scheduler.plan()
        scheduler.snapshot()
        scheduler.commit(result)
        scheduler.snapshot()
        _, outputs = scheduler.outbox.drain()
        seconds.append(time.perf_counter() - start)
        assert len(outputs) == RUNNING
    return statistics.median(seconds) * 1e6


def main() -> None:
    queues = (0, 100, 10_000, 100_000)
    print(f"{'waiting':>8}", *(f"{waiting:>9,}" for waiting in queues))
    for policy in ("fcfs", "lpm", "lof"):
        print(f"{policy:>8}", *(f"{step_microseconds(waiting, policy):>6.0f} us" for waiting in queues))


if __name__ == "__main__":
    main()
