"""Draft slots in the real scheduler. The rig's checker verifies every output, page and weight span."""

import pytest

from headrace.core.constraint import Grammar
from headrace.core.messages import DraftCounts, Stopped
from headrace.core.sampling import StopRule
from headrace.core.weight_messages import ReleaseMemoryReq, ResumeMemoryReq
from tests.sim.model import GRAMMAR_GAVE_UP, FakeConstraint
from tests.support.rig import Rig, tokens


def sizes(rig):
    return [
        sum(len(scheduled_req.tokens) + len(scheduled_req.draft_tokens) for scheduled_req in plan.scheduled_reqs)
        for plan in rig.runner.plans
    ]


def test_accepted_draft_tokens_end_at_the_length_limit_and_are_counted():
    rig = Rig(max_draft_tokens=4)
    reply = rig.submit(tokens(10), 13)
    rig.finish()
    totals = rig.snapshot.totals
    assert (sizes(rig), reply.finish_info.drafts) == ([10, 5, 5, 2], DraftCounts(steps=3, proposed=9, accepted=9))
    assert (totals.verify_steps, totals.proposed_drafts, totals.accepted_drafts) == (3, 9, 9)


def test_draft_tokens_past_a_stop_are_neither_output_nor_in_a_span_nor_shared():
    rig = Rig(max_draft_tokens=20)
    stopped = rig.submit(tokens(14), stop=StopRule(60, strings=("stop",)))
    rig.run()
    assert (
        isinstance(stopped.finish_info.reason, Stopped)
        and stopped.finish_info.drafts.accepted == len(stopped.tokens) - 2
    )
    assert rig.snapshot.pool.evictable == (14 + len(stopped.tokens) - 1) // 16 * 16 < sum(sizes(rig)) // 16 * 16


def test_draft_tokens_take_only_what_a_step_has_left():
    rig = Rig(batch_slots=4, chunk=5, max_draft_tokens=20)
    rig.submit_call(3, tokens(1), 30)
    rig.finish()
    assert max(sizes(rig)) == 9


def test_a_pool_that_is_just_enough_without_draft_tokens_is_enough_with_them():
    rig = Rig(pool=64, max_draft_tokens=20)
    rig.draft_model.mistake = lambda: 1 if len(rig.runner.plans) % 2 else None
    replies = rig.submit_call(2, tokens(2), 31)
    rig.finish()
    assert all(reply.finish_info.drafts.accepted for reply in replies) and not rig.snapshot.totals.retractions


def test_a_grammar_that_fails_ahead_of_the_answer_fails_it_only_there():
    rig = Rig(max_draft_tokens=20)
    reply = rig.submit(tokens(4), 30, grammar=Grammar("regex", "6!"))
    rig.compiles[0].set_result(FakeConstraint("6!"))
    rig.finish()
    assert (len(reply.tokens), reply.finish_info.reason.message, reply.finish_info.drafts.accepted) == (
        6,
        GRAMMAR_GAVE_UP,
        4,
    )


def test_the_draft_model_reads_a_prompt_again_after_a_sleep():
    rig = Rig(max_draft_tokens=4)
    before = rig.submit(tokens(40), 7)
    rig.run()
    rig.send(ReleaseMemoryReq(0, ("kv_cache",)))
    rig.draft_model.lose_kv()
    rig.send(ResumeMemoryReq(1, ("kv_cache",)))
    after = rig.submit(tokens(40), 7)
    rig.finish()
    assert after.finish_info.drafts == before.finish_info.drafts == DraftCounts(steps=2, proposed=4, accepted=4)


@pytest.mark.parametrize("fault", ["should_fail", "mistake"])
def test_a_failing_draft_model_only_ends_drafting(fault):
    rig = Rig(max_draft_tokens=4)
    setattr(rig.draft_model, fault, lambda: 10**6)  # as a token, one that the served model lacks
    reply = rig.submit(tokens(10), 9)
    rig.finish()
    assert reply.finish_info.drafts == DraftCounts(steps=8)
