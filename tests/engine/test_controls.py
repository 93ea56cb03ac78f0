"""Pauses, flushes, weight versions, grammars and withheld final outputs, one step at a time."""

import json

import pytest

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import (
    ABORTED_ON_REQUEST,
    Aborted,
    AbortReq,
    ContinueReq,
    FlushReq,
    PauseReq,
    ReachedLength,
    ReleaseReplyReq,
    SetWeightVersionReq,
    StartProfileReq,
    StopProfileReq,
    WeightSpan,
)
from tests.sim.model import FakeConstraint
from tests.support.rig import Rig, tokens


def successes(rig):
    return {reply.call: reply.success for reply in rig.control_replies}


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("steps", [1, 3, 4, 6])
@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_at_any_stage_freezes_a_request_and_loses_nothing(mode, steps, in_flight):
    rig = Rig(chunk=32, in_flight=in_flight)
    reply = rig.submit(tokens(100), 10)
    rig.steps(steps)
    rig.send(PauseReq(0, mode))
    assert bool(rig.control_replies) == (in_flight == 1)
    rig.run()
    rig.send(FlushReq(1))
    assert successes(rig) == {0: True, 1: mode == "retract"}
    assert (reply.was_in is ListKind.WAITING, rig.snapshot.pool.used == 0) == (mode == "retract",) * 2
    newcomer = rig.submit(tokens(4))
    assert (rig.step(), rig.snapshot.paused, newcomer.was_in) == (False, True, ListKind.WAITING)
    rig.send(ContinueReq(2))
    rig.finish()
    assert reply.finish_info.reason == ReachedLength(10)


def test_an_abort_pause_ends_everything_and_aborts_work_while_paused():
    rig = Rig(batch_slots=1)
    before = [rig.submit(tokens(4), 30) for _ in range(2)]
    rig.steps(2)
    rig.send(PauseReq(0))
    assert [len(reply.tokens) for reply in before if reply.finish_info] == [2, 0]
    after = rig.submit(tokens(4))
    rig.send(AbortReq(after.spec.rid))
    assert after.finish_info.reason == ABORTED_ON_REQUEST


def test_a_flush_waits_for_idleness_as_long_as_it_is_told_to():
    rig = Rig()
    rig.submit(tokens(40), 3)
    rig.step()
    for call, timeout in enumerate([0.0, 1.0, 9.0]):
        rig.send(FlushReq(call, timeout))
    assert successes(rig) == {0: False}
    rig.now = 1.0
    rig.finish()
    assert successes(rig) == {0: False, 1: False, 2: True}
    assert rig.snapshot.pool.evictable == 0


def test_a_token_carries_the_version_of_its_launch():
    rig = Rig(in_flight=2)
    reply = rig.submit(tokens(4), 7)
    for call, (turns, version) in enumerate([(2, "v2"), (0, "v3"), (3, "default")]):
        rig.steps(turns)
        rig.runner.version = version
        rig.send(SetWeightVersionReq(call, version))
    rig.finish()
    assert reply.finish_info.weight_spans == [
        WeightSpan("default", 0, 2),
        WeightSpan("v3", 2, 5),
        WeightSpan("default", 5, 7),
    ]


def test_a_compiling_grammar_is_deferred_pressure_and_holds_up_nobody():
    rig = Rig(batch_slots=2)
    constrained, plain = rig.submit(tokens(4), 9, grammar=Grammar("regex", "3")), rig.submit(tokens(4))
    rig.run()
    assert (rig.snapshot.pressure(Load.DEFERRED), constrained.accepted, len(plain.tokens)) == (0.5, False, 4)
    rig.compiles[0].set_result(FakeConstraint("3"))
    rig.finish()
    assert len(constrained.tokens) == 4


@pytest.mark.parametrize("has_started", [False, True])
def test_a_late_grammar_revives_nothing(has_started):
    rig = Rig()
    reply = rig.submit(tokens(4), grammar=Grammar("regex", "3"))
    if has_started:
        rig.compiles[0].set_running_or_notify_cancel()
    rig.send(AbortReq(reply.spec.rid))
    assert rig.compiles[0].cancelled() != has_started
    if has_started:
        rig.compiles[0].set_result(FakeConstraint("3"))
    rig.finish()
    assert (rig.ended, list(rig.runner.plans)) == ([reply], [])


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (ReleaseReplyReq(0), ReachedLength(4)),
        (ReleaseReplyReq(0, Aborted("disk full", 500)), Aborted("disk full", 500)),
        (AbortReq("r0"), ABORTED_ON_REQUEST),
    ],
)
def test_a_withheld_request_holds_no_kv_and_gets_one_reply(message, reason):
    rig = Rig()
    reply = rig.submit(tokens(4), withhold=True)
    rig.run()
    assert (reply.finish_info, reply.withheld.reason, rig.snapshot.pool.used) == (None, ReachedLength(4), 0)
    assert rig.scheduler.is_idle()
    rig.send(message)
    rig.send(ReleaseReplyReq(0))
    rig.finish()
    assert (rig.ended, reply.finish_info.reason) == ([reply], reason)


@pytest.mark.parametrize(("steps", "names"), [(2, ["prefill", "decode"]), (None, ["prefill", "decode", "decode"])])
def test_a_trace_times_the_steps_asked_for(steps, names):
    rig = Rig(chunk=32)
    rig.runner.during_step = lambda: setattr(rig, "now", rig.now + 0.5)
    rig.send(StartProfileReq(0, skip=1, steps=steps))
    rig.send(StartProfileReq(1))
    rig.submit(tokens(40), 3)
    rig.finish()
    rig.send(StopProfileReq(2))
    assert successes(rig) == {0: True, 1: False, 2: steps is None}
    events = json.loads(next(reply.document for reply in rig.control_replies if reply.call == 0))["traceEvents"]
    assert [(event["name"], event["dur"]) for event in events] == [(name, 500_000) for name in names]
    assert events[0]["args"] == {"requests": 1, "tokens": 8, "draft_tokens": 0, "context_tokens": 40}


def test_kv_from_before_a_flush_stays_out_of_the_cache_even_if_it_is_released_later():
    rig = Rig()
    reply = rig.submit(tokens(20), 40)
    rig.steps(20)
    rig.runner.during_step = lambda: [rig.send(AbortReq(reply.spec.rid)), rig.send(FlushReq(0))]
    rig.finish()
    assert (successes(rig), rig.snapshot.pool.evictable) == ({0: True}, 0)
