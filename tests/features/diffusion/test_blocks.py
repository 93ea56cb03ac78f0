"""dLLM scheduling over the fake model. The rig's checker verifies every output and every page."""

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq, ContinueReq, PauseReq, ReachedLength
from headrace.core.sampling import LogprobOptions, StopRule, TokenLogprob
from headrace.features.diffusion.algorithms import JointThreshold, LowConfidence
from headrace.features.diffusion.block_state import BlockState
from headrace.kv_cache.radix_tree import RadixTree
from tests.sim.diffusion import DiffusionSide
from tests.support.rig import Rig, tokens

ONE_PER_STEP = LowConfidence(threshold=1.0)


def make_rig(algorithm=ONE_PER_STEP, block=4, **config):
    return Rig(side=DiffusionSide(algorithm), block=block, **config)


def shapes(plan):
    """Returns each scheduled request's start, length and number of masked positions."""
    return [
        (each.start, len(each.tokens), each.denoising and len(each.denoising.masked_positions))
        for each in plan.scheduled_reqs
    ]


def test_every_request_has_one_denoising_step_in_each_step_and_a_finished_block_costs_none():
    rig = make_rig(chunk=16, in_flight=2)
    for stem, length in enumerate([2, 8, 23]):
        rig.submit(tokens(length, stem), 6)
    rig.steps(4)
    assert list(map(shapes, rig.runner.plans)) == [
        [(0, 12, 4), (0, 8, None), (0, 4, 2)],
        [(8, 16, 1), (0, 4, 1), (8, 4, 3)],
        [(0, 8, 4), (8, 4, 2), (20, 8, 4)],
        [(4, 4, 3), (8, 4, 1), (24, 4, 3)],
    ]
    rig.finish()
    assert rig.snapshot.totals.generated_tokens == 18


def test_a_block_is_sent_when_it_is_finished_whatever_the_others_do():
    rig = make_rig()
    quick, slow = rig.submit(tokens(7), 9), rig.submit(tokens(4, 1), 9)
    sent = []
    while rig.step():
        sent.append((len(quick.tokens), len(slow.tokens)))
    assert list(dict.fromkeys(sent)) == [(1, 0), (1, 4), (5, 4), (5, 8), (9, 8), (9, 9)]


@pytest.mark.parametrize(("block", "common", "cached"), [(4, 70, 64), (4, 63, 48), (32, 64, 64), (32, 63, 32)])
def test_a_prefix_is_reused_by_whole_blocks(block, common, cached):
    rig = make_rig(LowConfidence(threshold=0.0), block, chunk=256)
    rig.submit(tokens(100))
    other = tokens(common) + tokens(100 - common, 5)
    beside = rig.submit(other)
    rig.run()
    later = rig.submit(other)
    rig.finish()
    assert (beside.last.cached_tokens, later.last.cached_tokens) == (cached, 96)


def test_a_page_of_a_long_block_cannot_be_known_by_its_own_tokens(monkeypatch):
    monkeypatch.setattr("headrace.kv_cache.full_attention.RadixTree", lambda _: RadixTree())
    with pytest.raises(AssertionError, match="wrong tokens"):
        test_a_prefix_is_reused_by_whole_blocks(32, 63, 32)


@pytest.mark.parametrize(("new", "cached"), [(16, 32), (15, 16)])
def test_an_unchanged_last_block_is_cached_unless_it_was_cut(new, cached):
    rig = make_rig(JointThreshold(threshold=0.0, edit_threshold=1.0), 16)
    first = rig.submit(tokens(16), new)
    rig.run()
    second = rig.submit(first.spec.prompt + first.tokens + tokens(5))
    rig.finish()
    assert second.last.cached_tokens == cached


def test_a_retraction_drops_only_the_unfinished_block():
    rig = make_rig(block=16)
    reply = rig.submit(tokens(16), 48)
    rig.steps(2 * 16 + 5)
    rig.send(PauseReq(0, "retract"))
    rig.run()
    assert (reply.was_in, len(reply.tokens), rig.snapshot.pool.used) == (ListKind.WAITING, 32, 0)
    rig.send(ContinueReq(1))
    rig.step()
    assert shapes(rig.runner.plans[-1]) == [(32, 32, 16)]
    rig.finish()


@pytest.mark.parametrize("block", [4, 32])
def test_requests_that_each_need_the_whole_pool_all_end(block):
    rig = make_rig(LowConfidence(threshold=0.2), block, pool=112)
    replies = [rig.submit(tokens(3, stem), 109) for stem in range(3)]
    rig.finish()
    assert [reply.finish_info.reason for reply in replies] == [ReachedLength(109)] * 3
    assert rig.snapshot.totals.retractions


def test_a_length_limit_only_cuts_the_answer():
    answers = []
    for new in (0, 1, 6, 40):
        rig = make_rig(block=32)
        answers.append(rig.submit(tokens(9), new, logprobs=LogprobOptions()).logprobs)
        rig.finish()
    assert answers == [answers[-1][:new] for new in (0, 1, 6, 40)]


def test_a_stop_token_cuts_its_block():
    round_down, stopped = make_rig(block=16), make_rig(block=16)
    known = round_down.submit(tokens(16), 16)
    round_down.finish()
    reply = stopped.submit(tokens(16), stop=StopRule(99, token_ids=frozenset(known.tokens[5:6])))
    stopped.finish()
    assert reply.tokens == known.tokens[: known.tokens.index(known.tokens[5]) + 1]


def test_an_abort_sends_nothing_of_the_unfinished_block():
    rig = make_rig()
    reply = rig.submit(tokens(4), 20)
    rig.steps(4 + 3)
    rig.send(AbortReq(reply.spec.rid))
    rig.finish()
    assert (len(reply.tokens), rig.scheduler.plugins.decode_strategy._block_states) == (4, {})


def test_each_token_has_the_version_of_the_step_that_wrote_it():
    rig = make_rig(block=16, weight_version="v1")
    reply = rig.submit(tokens(16), 16)
    rig.steps(5)
    rig.change_weights("v2")
    rig.finish()
    assert sum(span.end - span.start for span in reply.finish_info.weight_spans if span.version == "v1") == 5


def test_a_model_that_never_settles_is_stopped():
    block_state, steps = BlockState(JointThreshold(threshold=1.0), 0, [9], 4), 0
    while not block_state.is_finished:
        steps += 1
        block_state.apply_step([TokenLogprob(steps, -1.0)] * 3, "v")
    assert (steps, block_state.tokens, block_state.has_changed) == (3 + 16, [9, 19, 19, 19], True)
