import queue
import threading
import time
from unittest.mock import Mock

import pytest

from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.list_kind import Load
from headrace.core.messages import (
    ABORTED_ON_REQUEST,
    SHUTTING_DOWN,
    AbortReq,
    FlushReq,
    PauseReq,
    ReachedLength,
    SubmitReq,
)
from headrace.engine.loop import EngineLoop
from headrace.engine.thread import ThreadEngine
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.scheduler import Scheduler
from tests.sim.model import stop_matcher_for
from tests.sim.runner import FakeRunner
from tests.support.rig import generate_req, tokens


class Running:
    def __init__(self, **config):
        limits = Limits(1024, (PoolSpec(1024),), 1, 64)
        self.runner = FakeRunner(limits)
        self.scheduler = Scheduler(SchedulerConfig(limits, **config), time.monotonic)
        self.finish_reasons, self.replies = queue.SimpleQueue(), queue.SimpleQueue()
        self.engine = ThreadEngine(None, self._make_loop, self._deliver)

    def submit(self, serial, new=4):
        self.engine.send(SubmitReq([generate_req(serial, tokens(4), new)]))

    def _make_loop(self, deliver):
        return EngineLoop(self.scheduler, self.runner, stop_matcher_for, None, deliver, time.monotonic)

    def _deliver(self, update):
        self.snapshot = update.snapshot
        for output in update.outputs:
            if output.finish_info:
                self.finish_reasons.put((output.serial, output.finish_info.reason))
        for reply in update.replies:
            self.replies.put(reply)


@pytest.fixture
def start():
    started = []
    yield lambda **config: started.append(Running(**config)) or started[-1]
    for running in started:
        running.engine.close()


def test_messages_take_effect_while_a_step_runs(start):
    running, stepping, go_on = start(), threading.Event(), threading.Event()
    running.runner.during_step = lambda: (stepping.set(), go_on.wait())
    running.submit(0)
    stepping.wait()
    running.submit(1)
    assert (running.snapshot.requests(Load.RUNNING), running.snapshot.requests(Load.CAPACITY)) == (1, 1)
    running.engine.send(AbortReq("r0"))
    assert running.finish_reasons.get_nowait() == (0, ABORTED_ON_REQUEST)
    assert running.snapshot.pool.used == 16
    go_on.set()
    assert running.finish_reasons.get() == (1, ReachedLength(4))


def test_an_idle_engine_wakes_for_a_deadline(start):
    running = start(waiting_timeout=0.01)
    running.engine.send(PauseReq(0))
    running.submit(0)
    assert running.finish_reasons.get()[1].status == 503


def test_closing_answers_those_before_and_after(start):
    running = start()
    running.engine.send(PauseReq(0))
    running.submit(0)
    running.engine.close()
    running.submit(1)
    assert [running.finish_reasons.get_nowait() for _ in range(2)] == [(0, SHUTTING_DOWN), (1, SHUTTING_DOWN)]
    assert running.finish_reasons.empty()


@pytest.mark.parametrize("error", [ZeroDivisionError, BaseException])
def test_a_bug_in_scheduling_answers_everyone_and_shows_as_a_failure(start, error):
    running = start()
    running.scheduler.commit = Mock(side_effect=error)
    running.engine.send(SubmitReq([generate_req(serial, tokens(4), 4) for serial in range(3)]))
    finish_reasons = [running.finish_reasons.get() for _ in range(3)]
    assert [(serial, reason.status) for serial, reason in finish_reasons] == [(0, 500), (1, 500), (2, 500)]
    assert error.__name__ in running.engine.failure
    running.engine.send(FlushReq(7))
    assert (running.replies.get_nowait().success, running.snapshot.requests(Load.CAPACITY)) == (False, 0)
