"""Answer windows. The rig compares every token with that of a reference model that has the same window."""

import pytest

from headrace.core.messages import ContinueReq, PauseReq, ReachedLength
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize(("in_flight", "draft_tokens"), [(1, 0), (2, 0), (1, 20)])
def test_an_answer_far_longer_than_the_pool_is_served(in_flight, draft_tokens):
    rig = Rig(pool=96, answer_window=33, in_flight=in_flight, max_draft_tokens=draft_tokens)
    reply = rig.submit(tokens(40), 400)
    rig.finish()
    assert (reply.finish_info.reason, reply.last.num_retractions) == (ReachedLength(400), 0)


def test_kv_stays_bounded_in_a_large_pool():
    rig, most = Rig(answer_window=33), 0
    rig.submit(tokens(40), 400)
    while rig.step():
        most = max(most, rig.snapshot.pool.used)
    assert most == 48 + 48


@pytest.mark.parametrize(("pool", "steps"), [(96, 17), (1024, 5)])
def test_a_long_answer_is_computed_again_in_chunks_as_large_as_the_pool_allows(pool, steps):
    rig = Rig(pool=pool, answer_window=33)
    reply = rig.submit(tokens(40), 400)
    rig.steps(300)
    rig.send(PauseReq(1, "retract"))
    rig.run()
    rig.send(ContinueReq(2))
    before, planned = len(reply.tokens), len(rig.runner.plans)
    while len(reply.tokens) == before:
        rig.step()
    assert len(rig.runner.plans) - planned == steps
    rig.finish()
    assert (reply.finish_info.reason, reply.last.num_retractions) == (ReachedLength(400), 1)


def test_an_answer_and_a_prompt_of_the_same_tokens_share_only_the_first_prompt():
    rig = Rig(answer_window=5)
    first = rig.submit(tokens(40), 200)
    rig.steps(100)
    rig.send(PauseReq(1, "retract"))
    rig.run()
    rig.send(ContinueReq(2))
    second = rig.submit(tokens(40) + first.tokens, 1, priority=1)
    rig.finish()
    third = rig.submit(tokens(40) + first.tokens, 1)
    rig.finish()
    assert (second.last.cached_tokens, third.last.cached_tokens) == (32, len(second.spec.prompt) // 16 * 16)
