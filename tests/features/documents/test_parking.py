"""The scheduler's side of a chain. The rig's checker judges every answer against the budget that was left."""

import pytest

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import BUDGET_SPENT, AbortReq, ContinueReq, FlushReq, PauseReq, ReachedLength
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import StopRule
from headrace.features.documents.parking import FLUSHED
from headrace.scheduler.intake import DISPLACED, QUEUE_FULL
from tests.sim.model import FakeConstraint
from tests.support.rig import Rig, tokens


def parking_rig(has_encoded=lambda *_: True, **config):
    rig = Rig(**config)
    rig.park_chains(has_encoded)
    return rig


def links(rig, count, new=4, **fields):
    return [rig.submit_link(index, tokens(20, index), new, **fields) for index in range(count)]


def reasons(replies):
    return [reply.finish_info.reason for reply in replies]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_links_run_in_turn_on_one_budget(in_flight):
    rig = parking_rig(in_flight=in_flight)
    replies = links(rig, 4, budget=10)
    rig.steps(2)
    assert [reply.was_in for reply in replies[1:]] == [ListKind.PARKED] * 3
    assert (rig.snapshot.pressure(Load.DEFERRED), rig.snapshot.pool.used) == (3 / 8, 32)
    rig.finish()
    assert reasons(replies) == [ReachedLength(4), ReachedLength(4), ReachedLength(2), BUDGET_SPENT]


def test_min_new_tokens_gives_way_to_the_budget():
    rig = parking_rig()
    replies = links(rig, 2, budget=7, stop=StopRule(5, min_new_tokens=5))
    rig.finish()
    assert [len(reply.tokens) for reply in replies] == [5, 2]


def test_a_link_that_comes_after_its_predecessors_end_is_not_parked():
    rig = parking_rig()
    links(rig, 1, budget=6)
    rig.run()
    late = rig.submit_link(1, tokens(20, 1), budget=6)
    rig.finish()
    assert (late.finish_info.timeline[0].kind, len(late.tokens)) == (ListKind.WAITING, 2)


def test_a_link_that_comes_after_an_abort_ends_for_the_same_cause():
    rig = parking_rig()
    (first,) = links(rig, 1)
    rig.send(AbortReq(first.spec.rid, reason=DISPLACED))
    assert rig.submit_link(1, tokens(20)).finish_info.reason == DISPLACED


@pytest.mark.parametrize("struck", range(3))
def test_an_abort_of_any_link_ends_its_chain_and_no_other(struck):
    rig = parking_rig()
    replies, others = links(rig, 3), links(rig, 2, chain="other")
    rig.steps(2)
    rig.send(AbortReq(replies[struck].spec.rid))
    rig.finish()
    assert reasons(replies) == [AbortReq().reason] * 3 and reasons(others) == [ReachedLength(4)] * 2


@pytest.mark.parametrize("compiles_in_time", [True, False])
def test_a_link_waits_for_both_its_grammar_and_its_turn(compiles_in_time):
    rig = parking_rig()
    links(rig, 1, budget=6)
    second = rig.submit_link(1, tokens(20), budget=6, grammar=Grammar("regex", "9"))
    rig.steps(1 if compiles_in_time else 9)
    rig.compiles[0].set_result(FakeConstraint("9"))
    rig.finish()
    was_parked = ListKind.PARKED in [visit.kind for visit in second.finish_info.timeline]
    assert (was_parked, len(second.tokens)) == (compiles_in_time, 2)


def test_retracting_a_link_releases_nothing():
    rig = parking_rig()
    first, second = links(rig, 2)
    rig.steps(2)
    rig.send(PauseReq(0, "retract"))
    rig.step()
    assert (first.was_in, second.was_in) == (ListKind.WAITING, ListKind.PARKED)
    rig.send(ContinueReq(1))
    rig.finish()
    assert rig.ended == [first, second] and reasons(rig.ended) == [ReachedLength(4)] * 2


def test_only_a_flush_that_succeeds_ends_the_chain():
    rig = parking_rig()
    replies, plain = links(rig, 3), rig.submit(tokens(9))
    rig.steps(2)
    rig.send(FlushReq(0))
    assert not rig.ended
    rig.send(PauseReq(1, "retract"))
    rig.send(FlushReq(2))
    assert [reply.success for reply in rig.control_replies] == [False, True, True]
    assert reasons(replies) == [FLUSHED] * 3 and plain.finish_info is None


def test_the_waiting_timeout_counts_from_a_links_turn():
    rig = parking_rig(batch_slots=1, waiting_timeout=10.0)
    _, second, third = links(rig, 3)
    rig.step()
    rig.now = 100.0
    rig.finish()
    assert reasons([second, third]) == [ReachedLength(4)] * 2 and second.finish_info.timings.queue == 0


def test_a_link_that_waits_too_long_for_room_ends_its_chain():
    rig = parking_rig(batch_slots=1, waiting_timeout=10.0)
    _, *later = links(rig, 3)
    rig.step()
    rig.submit(tokens(9), 50, priority=1)
    rig.steps(6)
    rig.now = 10.0
    rig.finish()
    assert all("waited for more" in reason.message for reason in reasons(later))


def test_a_full_queue_refuses_only_a_chains_first_link():
    rig = parking_rig(batch_slots=1, max_queued_requests=0)
    replies = links(rig, 2)
    assert rig.submit_link(0, tokens(9), chain="other").finish_info.reason == QUEUE_FULL
    rig.finish()
    assert reasons(replies) == [ReachedLength(4)] * 2


def shown(prompt, *starts):
    return tuple(MultiModalItem(prompt[start], start, 1, 1, 1, b"") for start in starts)


def test_only_the_next_links_images_are_encoded_and_only_beside_decoding():
    prompts = [tokens(40), tokens(16) + tokens(9, 1), tokens(20, 2)]
    mm_items = [(), shown(prompts[1], 3, 20), shown(prompts[2], 0)]
    rig = parking_rig(lambda *_: sum(bool(plan.encoder_inputs) for plan in rig.runner.plans) >= 2, chunk=20)
    for index in range(3):
        rig.submit_link(index, prompts[index], 5, mm_items=mm_items[index])
    rig.steps(6)
    uncached = [mm_items[1][1]]  # the other is under a prefix hit
    assert [list(plan.encoder_inputs) for plan in rig.runner.plans] == [[], [], uncached, uncached, [], []]


def test_images_that_were_evicted_are_not_encoded_early_again():
    answers = iter([False, True])
    rig = parking_rig(lambda *_: next(answers, False))
    links(rig, 1, 9)
    rig.submit_link(1, tokens(20, 1), mm_items=shown(tokens(20, 1), 0))
    rig.finish()
    assert sum(bool(plan.encoder_inputs) for plan in rig.runner.plans) == 1
