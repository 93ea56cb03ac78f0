import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, ReachedLength, UnpinReq
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize(("in_flight", "draft_tokens"), [(1, 0), (2, 0), (1, 20)])
def test_a_long_text_is_served_in_a_window_and_a_page(in_flight, draft_tokens):
    rig = Rig(window=33, window_pool=48, in_flight=in_flight, max_draft_tokens=draft_tokens)
    reply = rig.submit(tokens(500), 300)
    rig.finish()
    assert (reply.finish_info.reason, reply.last.num_retractions) == (ReachedLength(300), 0)


def test_window_kv_stays_bounded_in_a_large_pool():
    rig, most = Rig(window=33, window_pool=1024), 0
    rig.submit(tokens(500), 300)
    while rig.step():
        most = max(most, rig.snapshot.pools[1].used)
    assert most == 48


def cached(rig, prompt, **fields):
    reply = rig.submit(prompt, 1, **fields)
    rig.run()
    return reply.last.cached_tokens


def test_a_prefix_cache_hit_ends_where_a_whole_window_survives_and_recomputing_refills_it():
    rig = Rig(window=33, window_pool=160)
    assert cached(rig, tokens(200)) == 0
    assert cached(rig, tokens(200)) == 192
    assert cached(rig, tokens(60)) == 0  # the full-attention layers still have all of it cached
    assert cached(rig, tokens(60)) == 48
    assert cached(rig, tokens(100)) == 48
    rig.finish()


def test_requests_that_arrive_together_share_their_window():
    rig = Rig(window=33, window_pool=256, chunk=128)
    replies = rig.submit_call(3, tokens(100), 40)
    rig.finish()
    assert [reply.last.cached_tokens for reply in replies] == [0, 96, 96]


def test_a_pin_keeps_its_window_and_gives_way_when_that_is_needed():
    rig = Rig(window=33, window_pool=144)
    cached(rig, tokens(100), pin="chat")
    cached(rig, tokens(300, 1))
    assert rig.snapshot.pools[1].used == 32
    assert cached(rig, tokens(120), pin="chat") == 96
    rig.send(UnpinReq("chat"))
    rig.finish()

    rig = Rig(window=33, window_pool=48)
    cached(rig, tokens(100), pin="chat")
    cached(rig, tokens(300, 1))
    assert rig.snapshot.pool.pinned_sessions == 0


def test_decoding_requests_that_outgrow_the_window_pool_take_turns():
    rig = Rig(window=65, window_pool=128)
    replies = [rig.submit(tokens(10, stem), 150) for stem in (1, 2, 3)]
    rig.finish()
    assert [reply.finish_info.reason for reply in replies] == [ReachedLength(150)] * 3
    assert replies[0].last.num_retractions == 0 < replies[2].last.num_retractions


def starved(in_flight):
    """Sets up a decoding request that has grown into the pages that a prompt needs for its next chunk."""
    rig = Rig(window=257, window_pool=320, chunk=5, in_flight=in_flight)
    decoding = rig.submit(tokens(2, 1), 61)
    rig.steps(2)
    prompt = rig.submit(tokens(600, 2))
    for _ in range(100):
        rig.step()
        if prompt.was_in is ListKind.CHUNKED and len(rig.runner.plans[-1].scheduled_reqs) == 1:
            (req,) = rig.scheduler.lists.chunked
            assert (req.scheduled, rig.snapshot.pools[1].used) == (256, 320)
            return rig, decoding, prompt
    raise AssertionError("the prompt never sat out a step")


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_starved_prompt_sits_out_a_step_and_an_abort_there_leaves_no_lock(in_flight):
    rig, decoding, prompt = starved(in_flight)
    rig.send(AbortReq(abort_all=True))
    rig.finish()
    assert isinstance(decoding.finish_info.reason, Aborted) and isinstance(prompt.finish_info.reason, Aborted)
    kv_cache = rig.scheduler.kv_cache
    assert not kv_cache.tree.locks and not kv_cache.groups[1].cached.locks
    assert cached(rig, tokens(600, 2)) == 256


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_starved_prompt_goes_on(in_flight):
    rig, decoding, prompt = starved(in_flight)
    rig.finish()
    assert (decoding.finish_info.reason, prompt.finish_info.reason) == (ReachedLength(61), ReachedLength(4))
