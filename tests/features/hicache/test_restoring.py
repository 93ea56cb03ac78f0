"""HiCache under the real scheduler, over the fake model. The rig's checker verifies every output."""

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq, FlushReq, ReachedLength, RestoredPrefix
from headrace.core.sampling import LogprobOptions
from tests.sim.hicache import FlakyHostCache
from tests.support.rig import Rig, tokens

WINDOW = {"window": 33, "window_pool": 160}


def after_a_restart(prompt, new=1, **config):
    host_cache = FlakyHostCache(1000)
    before = Rig(host_cache=host_cache, **config)
    reply = before.submit(prompt, new)
    before.finish()
    return Rig(host_cache=host_cache, **config), reply


@pytest.mark.parametrize("config", [{}, {"in_flight": 2}, {"max_draft_tokens": 4}, WINDOW])
def test_a_prompt_and_its_answer_come_back(config):
    rig, first = after_a_restart(tokens(200), 50, **config)
    reply = rig.submit(tokens(200) + first.tokens)
    rig.finish()
    assert (reply.last.cached_tokens, reply.last.restored) == (240, RestoredPrefix("host", 240))
    assert (rig.snapshot.totals.prefill_tokens, rig.snapshot.totals.cached_prompt_tokens) == (10, 240)


def test_a_window_model_restores_only_the_last_window_of_any_prefix():
    rig, _ = after_a_restart(tokens(400), **WINDOW)
    reply = rig.submit(tokens(100))
    rig.finish()
    assert reply.last.cached_tokens == 96
    assert [group for group, _ in rig.hicache.written] == [0] * 6 + [1] * 2


def test_only_what_the_pool_has_lost_is_restored():
    rig = Rig(pool=256, host_cache=FlakyHostCache(1000))
    for prompt in (tokens(200), tokens(150, 1), tokens(200)):
        reply = rig.submit(prompt, 1)
        rig.run()
    assert (reply.last.cached_tokens, reply.last.restored.tokens) == (192, 96)


def test_others_are_served_while_a_request_waits_for_its_copy():
    rig, _ = after_a_restart(tokens(200))
    waiting, other = rig.submit(tokens(200)), rig.submit(tokens(20, 1))
    rig.steps(10)
    assert (waiting.was_in, other.finish_info.reason) == (ListKind.RESTORING, ReachedLength(4))
    rig.finish()


def test_samples_of_one_prompt_share_one_copy():
    rig, _ = after_a_restart(tokens(200))
    replies = rig.submit_call(3, tokens(200))
    rig.step()
    assert len(rig.hicache.jobs) == 1
    rig.finish()
    assert [(reply.last.cached_tokens, bool(reply.last.restored)) for reply in replies] == [
        (192, True),
        (192, False),
        (192, False),
    ]


@pytest.mark.parametrize("config", [{}, WINDOW])
def test_an_abort_frees_the_pages_at_once_and_the_late_copy_lands_nowhere(config):
    rig, _ = after_a_restart(tokens(200), **config)
    reply = rig.submit(tokens(200))
    rig.step()
    rig.send(AbortReq(reply.spec.rid))
    assert rig.snapshot.pool.used == 0
    rig.hicache.finish_job()
    assert rig.hicache.written == []
    again = rig.submit(tokens(200))
    rig.finish()
    assert again.last.cached_tokens == 192


@pytest.mark.parametrize(("config", "cached"), [({}, 80), (WINDOW, 0)])
def test_a_damaged_page_is_computed_and_saved_again(config, cached):
    rig, _ = after_a_restart(tokens(200), **config)
    reads = iter(range(1000))
    rig.hicache.host_cache.is_damaged = lambda: next(reads) == 5
    reply = rig.submit(tokens(200))
    rig.run()
    assert (reply.last.cached_tokens, reply.finish_info.reason) == (cached, ReachedLength(4))
    assert rig.snapshot.totals.prefill_tokens == 200 - 80
    rig.send(FlushReq(0))
    again = rig.submit(tokens(200))
    rig.finish()
    assert again.last.cached_tokens == 192


def test_a_restore_ends_where_prompt_logprobs_begin():
    rig, _ = after_a_restart(tokens(200))
    reply = rig.submit(tokens(200), logprobs=LogprobOptions(0, (), 70))
    rig.finish()
    assert reply.last.cached_tokens == 64


def test_a_prompt_never_waits_for_the_window_pages_of_a_request_that_waits_for_it():
    """Both begin with the cached window, and the restored one runs only after the other's last chunk."""
    rig, _ = after_a_restart(tokens(80), window=65, window_pool=128, chunk=16)
    rig.submit(tokens(65), 1)
    rig.run()
    replies = [rig.submit(tokens(81), 1), rig.submit(tokens(64) + tokens(200, 1), 1)]
    rig.steps(3)
    rig.finish()
    assert [reply.last.cached_tokens for reply in replies] == [80, 64]


def test_a_decoding_request_that_needs_the_pages_takes_them_from_a_restore():
    rig, _ = after_a_restart(tokens(100), pool=160)
    decoder = rig.submit(tokens(4, 1), 150)
    rig.step()
    restored = rig.submit(tokens(100))
    rig.steps(150)
    rig.finish()
    assert (decoder.last.num_retractions, restored.last.num_retractions) == (0, 1)
