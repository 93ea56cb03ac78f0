"""Chunked prefill, the prefix cache and retraction. The rig compares each answer with the request run alone."""

from unittest.mock import Mock

import pytest

from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import Aborted, AbortReq, ReachedLength
from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.scheduler.output_tokens import append_output
from tests.support.rig import Rig, generate_req, tokens

both_depths = pytest.mark.parametrize("in_flight", [1, 2])


@both_depths
@pytest.mark.parametrize("length", [30, 31, 32, 33, 34, 63, 64, 65])
@pytest.mark.parametrize("new", [0, 1, 3])
def test_prompts_around_a_chunk_boundary(length, new, in_flight):
    rig = Rig(chunk=32, in_flight=in_flight)
    reply = rig.submit(tokens(length), new, logprobs=LogprobOptions(prompt_start=0))
    rig.finish()
    assert (reply.finish_info.reason, len(reply.prompt_logprobs)) == (ReachedLength(new), length - 1)
    assert rig.snapshot.totals.prefill_steps == -(-length // 32)


def test_a_stream_gains_a_token_with_every_chunk_of_a_long_prompt():
    rig = Rig(chunk=32)
    stream = rig.submit(tokens(4), 50)
    rig.step()
    rig.submit(tokens(320, 1))
    rig.steps(10)
    assert len(stream.tokens) == 11
    assert [len(scheduled_req.tokens) for scheduled_req in rig.runner.plans[-1].scheduled_reqs] == [1, 32]


@both_depths
@pytest.mark.parametrize("chunk", [32, 100, 1024])
def test_requests_that_arrive_together_compute_their_prefix_once(chunk, in_flight):
    rig = Rig(chunk=chunk, in_flight=in_flight)
    replies = [rig.submit(tokens(160) + tokens(10, own)) for own in range(1, 7)]
    rig.finish()
    assert [reply.last.cached_tokens for reply in replies] == [0, *[160] * 5]
    assert rig.snapshot.totals.prefill_tokens == 160 + 6 * 10


@pytest.mark.parametrize(
    ("config", "fields", "cached"),
    [
        ({}, {}, 48),  # the last token is always computed, and with it the last page
        ({"prefix_cache": False}, {}, 0),
        ({}, {"cache_namespace": ("other",)}, 0),
        ({}, {"logprobs": LogprobOptions(prompt_start=40)}, 32),
        ({}, {"logprobs": LogprobOptions(prompt_start=0)}, 0),
    ],
)
def test_what_a_repeated_prompt_reuses(config, fields, cached):
    rig = Rig(**config)
    rig.submit(tokens(64))
    rig.run()
    again = rig.submit(tokens(64), **fields)
    rig.finish()
    assert again.last.cached_tokens == cached


def test_an_answer_is_a_prefix_for_the_next_turn():
    rig = Rig()
    first = rig.submit(tokens(20), 30)
    rig.run()
    second = rig.submit(tokens(20) + first.tokens + [1])
    rig.finish()
    assert second.last.cached_tokens == 48


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig = Rig(pool=128)
    for stem, length in [(1, 49), (2, 49), (1, 49), (3, 49)]:
        rig.submit(tokens(length, stem), 1)
        rig.run()
    assert [len(rig.scheduler.kv_cache.tree.match((), tokens(49, stem), 3)) for stem in (1, 2, 3)] == [3, 1, 3]


@both_depths
def test_four_long_answers_all_finish_in_a_small_pool(in_flight):
    rig = Rig(pool=512, in_flight=in_flight)
    replies = [rig.submit(tokens(20, stem), 300) for stem in range(4)]
    rig.finish()
    assert [len(reply.tokens) for reply in replies] == [300] * 4
    assert replies[0].last.num_retractions == 0
    assert sum(reply.last.num_retractions for reply in replies) == rig.snapshot.totals.retractions > 0
    assert [reply.last.cached_tokens for reply in replies] == [0] * 4


@both_depths
@pytest.mark.parametrize(("prompt", "new"), [(1, 63), (63, 1), (64, 0)])
def test_a_request_that_fills_the_pool_is_served_even_if_its_prompt_is_cached(prompt, new, in_flight):
    rig = Rig(pool=64, in_flight=in_flight)
    replies = [rig.submit(tokens(prompt), new, logprobs=LogprobOptions(prompt_start=0)) for _ in range(3)]
    rig.finish()
    assert [reply.finish_info.reason for reply in replies] == [ReachedLength(new)] * 3


@both_depths
def test_an_abort_takes_effect_in_every_state(in_flight):
    rig = Rig(pool=4096, chunk=32, in_flight=in_flight)
    left_from = set()

    def leave_during_the_step():
        if len(rig.runner.plans) - first_step >= steps and not reply.finish_info:
            left_from.add(reply.was_in)
            rig.send(AbortReq(reply.spec.rid))
            assert isinstance(reply.finish_info.reason, Aborted)

    rig.runner.during_step = leave_during_the_step
    for steps in range(20):
        first_step, reply = len(rig.runner.plans), rig.submit(tokens(200, steps), 100)
        leave_during_the_step()
        rig.finish()
    assert left_from == {ListKind.WAITING, ListKind.CHUNKED, ListKind.PREFILL_LAUNCHED, ListKind.DECODING}


def test_pressure_follows_the_lists_without_a_step():
    rig = Rig(batch_slots=2)
    for _ in range(7):
        rig.submit(tokens(4), 100)
    rig.steps(3)
    assert (rig.snapshot.pressure(Load.CAPACITY), rig.snapshot.requests(Load.RUNNING)) == (2.5, 2)
    rig.send(AbortReq(abort_all=True))
    assert (rig.snapshot.pressure(Load.CAPACITY), rig.snapshot.pool.used, rig.snapshot.tokens_per_second) == (0, 0, 0)


def test_an_answer_that_is_not_streamed_is_reported_twice():
    rig = Rig()
    reply = rig.submit(tokens(4), 20, stream_interval=None)
    rig.steps(19)
    assert len(reply.tokens) == 1
    rig.finish()
    assert len(reply.last.tokens) == 19


@both_depths
def test_a_failed_step_fails_only_its_own_requests(in_flight):
    rig = Rig(chunk=32, in_flight=in_flight)
    own, sharing = rig.submit(tokens(32)), rig.submit(tokens(40))
    faults = iter([False] * in_flight + [True])
    rig.runner.should_fail = lambda: next(faults, False)
    rig.finish()
    assert own.finish_info.reason == Aborted("The model step failed: planted", 500)
    assert sharing.finish_info.reason == ReachedLength(4)


def test_a_broken_stop_matcher_fails_only_its_own_request():
    req = Request(generate_req(0, tokens(4), 9), 0.0, Mock(feed=Mock(side_effect=ValueError("broken"))))
    req.unshare_tokens()
    assert append_output(req, [5], "default") == Aborted(
        "Following the answer's text failed: ValueError('broken')", 500
    )
