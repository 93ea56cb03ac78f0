"""Priorities, policies, the queue limit and timeouts."""

import pytest

from headrace.core.constraint import Grammar
from headrace.core.errors import InvalidRequestError
from headrace.core.messages import Aborted, AbortReq, PauseReq, ReachedLength
from headrace.scheduler.intake import DISPLACED, QUEUE_FULL
from headrace.scheduler.policies import LPM_LOOKAHEAD
from tests.sim.model import FakeConstraint
from tests.support.rig import Rig, tokens


def arrive_in_turn(priorities, **config):
    rig = Rig(batch_slots=1, max_queued_requests=3, preemption_threshold=10, **config)
    for priority in priorities:
        rig.submit(tokens(4), 30, priority=priority)
        rig.step()
    rig.finish()
    return rig


@pytest.mark.parametrize(
    ("arrivals", "order"),
    [
        ([0, 1, 1, 2], [0, 3, 1, 2]),
        ([0, 11, 22], [2, 1, 0]),
        ([0, 5], [0, 1]),
        ([0, 10], [0, 1]),
        ([0, 10, 20], [2, 1, 0]),
    ],
)
def test_finishing_order(arrivals, order):
    assert [reply.spec.serial for reply in arrive_in_turn(arrivals).ended] == order


@pytest.mark.parametrize(
    ("arrivals", "lost", "reason"),
    [([1, 2, 3, 4, 5, 6, 7], [2, 3, 4], DISPLACED), ([7, 6, 5, 4, 3, 2, 1], [3, 2, 1], QUEUE_FULL)],
)
def test_a_full_queue_drops_its_lowest_priority(arrivals, lost, reason):
    aborted = [reply for reply in arrive_in_turn(arrivals).ended if isinstance(reply.finish_info.reason, Aborted)]
    assert [(reply.spec.priority, reply.finish_info.reason) for reply in aborted] == [(each, reason) for each in lost]


def test_a_burst_between_two_steps_fills_the_batch_slots_before_the_queue():
    rig = Rig(batch_slots=4, max_queued_requests=2)
    replies = [rig.submit(tokens(4)) for _ in range(8)]
    rig.finish()
    assert [reply.finish_info.reason for reply in replies] == [ReachedLength(4)] * 6 + [QUEUE_FULL] * 2


def test_the_queue_limit_holds_when_kv_pages_are_short():
    rig = Rig(pool=64, batch_slots=8, max_queued_requests=1)
    rig.submit(tokens(40), 20)
    rig.submit(tokens(40, 1))
    rig.step()
    assert rig.submit(tokens(4)).finish_info.reason == QUEUE_FULL
    rig.send(AbortReq(abort_all=True))
    assert [rig.submit(tokens(4)).accepted for _ in range(4)] == [True] * 4


def test_a_retracted_request_never_faces_the_queue_limit():
    rig = Rig(batch_slots=1, max_queued_requests=0)
    retracted = rig.submit(tokens(4), 30)
    rig.steps(2)
    rig.send(PauseReq(0, "retract"))
    assert rig.submit(tokens(4), priority=99).finish_info.reason == QUEUE_FULL
    assert (retracted.finish_info, retracted.was_in.value) == (None, "waiting")


def test_nobody_is_preempted_unless_enough_room_results():
    rig = Rig(pool=160, preemption_threshold=10)
    small, large = rig.submit(tokens(4, 1), 10), rig.submit(tokens(90, 2), 10, priority=50)
    rig.steps(3)
    rig.submit(tokens(100, 3), priority=50)
    rig.finish()
    assert (small.last.num_retractions, large.last.num_retractions) == (0, 0)


def test_the_newest_of_the_lowest_priority_is_preempted():
    rig = Rig(batch_slots=3, preemption_threshold=10)
    running = [rig.submit(tokens(4), 30, priority=priority) for priority in (0, 0, 5)]
    rig.steps(2)
    rig.submit(tokens(4), priority=50)
    rig.finish()
    assert [reply.last.num_retractions for reply in running] == [0, 1, 0]


def test_lof_starts_the_longest_output_first():
    rig = Rig(batch_slots=1, policy="lof")
    for new in (2, 9, 5):
        rig.submit(tokens(4), new)
    rig.finish()
    assert [len(reply.tokens) for reply in rig.ended] == [9, 5, 2]


def test_lpm_prefers_cached_prompts_but_starves_nobody():
    rig = Rig(batch_slots=1, policy="lpm")
    rig.submit(tokens(40), 1)
    rig.run()
    cold = rig.submit(tokens(40, 1), 1)
    while not cold.finish_info:
        rig.submit(tokens(40), 1)
        rig.step()
    assert rig.ended.index(cold) == 1 + LPM_LOOKAHEAD


def test_the_waiting_timeout_spares_those_that_started():
    rig = Rig(batch_slots=1, waiting_timeout=5.0)
    started, waiting = rig.submit(tokens(4), 30), rig.submit(tokens(4))
    rig.step()
    rig.now = 5.0
    rig.finish()
    assert started.finish_info.reason == ReachedLength(30)
    assert waiting.finish_info.reason == Aborted("The request waited for more than 5 s without starting.", 503)


def test_the_running_timeout_counts_from_admission_and_keeps_the_output():
    rig = Rig(running_timeout=5.0)
    reply = rig.submit(tokens(4), 30)
    rig.now = 100.0
    rig.steps(2)
    rig.now = 105.0
    rig.finish()
    assert (reply.finish_info.reason, len(reply.tokens)) == (Aborted("The request ran for more than 5 s.", 503), 2)
    assert (reply.finish_info.timings.queue, reply.finish_info.timings.prefill, reply.finish_info.timings.decode) == (
        100,
        0,
        5,
    )


def test_kv_cache_pressure_retracts_the_lowest_priority_which_resumes_before_newcomers():
    rig = Rig(pool=96, batch_slots=2, policy="lof")
    low, high = rig.submit(tokens(4, 1), 70), rig.submit(tokens(4, 2), 70, priority=1)
    rig.step()
    newcomer = rig.submit(tokens(4, 3), 90)
    rig.finish()
    assert (low.last.num_retractions, high.last.num_retractions) == (1, 0)
    assert rig.ended == [high, low, newcomer]


def test_a_newcomer_waits_rather_than_take_the_room_that_a_long_answer_needs():
    rig = Rig(pool=160)
    rig.submit(tokens(4, 1), 150)
    rig.steps(100)
    rig.submit(tokens(30, 2), 100)
    rig.finish()
    assert rig.snapshot.totals.retractions == 0


def test_lpm_admits_the_request_that_a_victim_made_room_for():
    rig = Rig(pool=160, batch_slots=2, policy="lpm", preemption_threshold=10)
    rig.submit(tokens(64, 1), 60, priority=50)
    rig.submit(tokens(4, 2), 60)
    rig.steps(3)
    head, _ = rig.submit(tokens(4, 3), priority=50), rig.submit(tokens(150, 1), priority=50)
    rig.step()
    assert len(head.tokens) == 1


def test_a_request_whose_grammar_is_compiling_can_be_displaced():
    rig = Rig(batch_slots=1, max_queued_requests=0)
    compiling = rig.submit(tokens(4), grammar=Grammar("regex", "3"))
    assert rig.submit(tokens(4), priority=1).accepted
    assert (compiling.finish_info.reason, rig.compiles[0].cancelled()) == (DISPLACED, True)


def full_queue():
    rig = Rig(batch_slots=1, max_queued_requests=3)
    rig.submit(tokens(4), 50)
    rig.step()
    return rig, rig.submit_call(3, tokens(4))


def test_a_call_that_is_refused_displaces_nobody():
    rig, waiters = full_queue()
    assert [reply.finish_info.reason for reply in rig.submit_call(4, tokens(4), priority=1)] == [QUEUE_FULL] * 4
    assert [reply.finish_info for reply in waiters] == [None] * 3
    assert [reply.accepted for reply in rig.submit_call(2, tokens(4), priority=1)] == [True] * 2
    assert [reply.finish_info and reply.finish_info.reason for reply in waiters] == [None, DISPLACED, DISPLACED]


def test_only_a_grammar_that_compiles_displaces_anybody():
    rig, waiters = full_queue()
    replies = [rig.submit(tokens(4), priority=1, grammar=Grammar("regex", "3")) for _ in range(4)]
    assert replies[3].finish_info.reason == QUEUE_FULL
    for job in rig.compiles[:2]:
        job.set_exception(InvalidRequestError("bad"))
    rig.step()
    assert [reply.finish_info for reply in waiters] == [None] * 3
    rig.compiles[2].set_result(FakeConstraint("3"))
    rig.step()
    assert [reply.finish_info and reply.finish_info.reason for reply in waiters] == [None, None, DISPLACED]
