"""Optimistic prefill, retraction and pauses, on both sides."""

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import ContinueReq, FlushReq, PauseReq, WeightSpan
from headrace.core.sampling import LogprobOptions
from headrace.features.disaggregation.prefill import PrefillConnector
from headrace.scheduler.request_list import ListError
from tests.sim.hicache import FlakyHostCache
from tests.support.pair import Pair
from tests.support.rig import Rig, tokens


def retract_and_flush(rig):
    rig.send(PauseReq(0, "retract"))
    rig.send(FlushReq(1))
    assert (rig.control_replies[-1].success, rig.snapshot.pool.free) == (True, rig.snapshot.pool.capacity)


@pytest.mark.parametrize(("attempts", "kind"), [(0, ListKind.PD_BOOTSTRAP), (1, ListKind.PD_SENDING)])
def test_an_optimistic_prompt_is_computed_before_its_peer_comes(attempts, kind):
    pair = Pair(attempts)
    sender = pair.to_prefill(spec := pair.spec(tokens(40)))
    pair.run()
    assert sender.was_in is kind
    pair.to_decode(spec)
    pair.finish()
    assert pair.prefill.snapshot.totals.prefill_tokens == 40


@pytest.mark.parametrize("short_of", [{"batch_slots": 1}, {"pool": 96}])
def test_an_optimistic_request_gives_way_to_paired_ones_until_its_attempts_are_spent(short_of):
    pair = Pair(attempts=2, prefill=short_of, chunk=16)
    sender = pair.to_prefill(spec := pair.spec(tokens(60), logprobs=LogprobOptions(prompt_start=0)))
    pair.run()
    seen = []
    for stem in 1, 2, 3:
        _, paired = pair.submit(tokens(60, stem))
        pair.run()
        seen.append((len(paired.tokens), pair.prefill.snapshot.totals.prefill_retries, sender.was_in))
    assert seen == [(4, 1, ListKind.PD_SENDING), (4, 2, ListKind.PD_BOOTSTRAP), (4, 2, ListKind.PD_BOOTSTRAP)]
    reply = pair.to_decode(spec)
    pair.finish()
    assert (len(sender.prompt_logprobs), len(sender.logprobs), len(reply.tokens)) == (59, 1, 4)


def test_an_optimistic_request_gives_up_the_chunk_budget_and_finds_its_work_cached():
    pair = Pair(attempts=3, chunk=16)
    sender = pair.to_prefill(spec := pair.spec(tokens(320)))
    pair.prefill.step()
    paired, _ = pair.submit(tokens(16, 1))
    pair.until(paired, ListKind.PD_SENDING)
    assert (sender.was_in, pair.prefill.snapshot.totals.prefill_retries) == (ListKind.PD_BOOTSTRAP, 1)
    pair.to_decode(spec)
    pair.finish()
    assert pair.prefill.snapshot.totals.prefill_tokens == 320 + 16


@pytest.mark.parametrize("kind", [ListKind.PD_BOOTSTRAP, ListKind.WAITING])
def test_requeueing_from_the_wrong_list_raises_and_changes_nothing(kind):
    pair = Pair()
    sender, _ = pair.submit(tokens(40))
    pair.until(sender, kind)
    scheduler = pair.prefill.scheduler
    with pytest.raises(ListError, match="cannot be requeued"):
        scheduler.plugins.find(PrefillConnector).claims.requeue(scheduler.lists.require(sender.spec.serial))
    pair.finish()
    assert (len(sender.tokens), pair.prefill.snapshot.totals.prefill_retries) == (1, 0)


@pytest.mark.parametrize("after_prefill", [False, True])
def test_opposite_orders_of_arrival_do_not_deadlock(after_prefill):
    pair = Pair(attempts=1, after_prefill=after_prefill, batch_slots=1)
    specs = [pair.spec(tokens(40, stem)) for stem in range(3)]
    for spec in specs:
        pair.to_prefill(spec)
    replies = [pair.to_decode(spec) for spec in reversed(specs)]
    pair.finish()
    assert [len(reply.tokens) for reply in replies] == [4, 4, 4]


@pytest.mark.parametrize("after_prefill", [False, True])
def test_a_decode_worker_with_a_small_pool_finishes_every_answer(after_prefill):
    pair = Pair(after_prefill=after_prefill, pool=512)
    replies = [pair.submit(tokens(20, stem), 300)[1] for stem in range(4)]
    pair.finish()
    assert [len(reply.tokens) for reply in replies] == [300] * 4
    assert pair.decode.snapshot.totals.retractions > 0


def test_a_request_that_fills_the_decode_pool_is_served():
    pair = Pair(pool=64)
    _, reply = pair.submit(tokens(60), 4)
    pair.finish()
    assert len(reply.tokens) == 4


def test_held_requests_outlast_flushes_updates_and_their_prefill_worker():
    pair = Pair(weight_version="v0")
    _, reply = pair.submit(tokens(40), 9, logprobs=LogprobOptions())
    pair.until(reply, ListKind.DECODING)
    pair.network.leave(pair.prefill_side.transport)
    for version in "v1", "v2", "v3":
        pair.decode.steps(2)
        retract_and_flush(pair.decode)
        pair.decode.change_weights(version)
        assert reply.was_in is ListKind.PD_HELD
        pair.decode.send(ContinueReq(2))
    pair.decode.finish()
    spans = [("v0", 0, 3), ("v1", 3, 5), ("v2", 5, 7), ("v3", 7, 9)]
    assert reply.finish_info.weight_spans == [WeightSpan(*span) for span in spans]


@pytest.mark.parametrize("kind", [ListKind.CHUNKED, ListKind.PD_SENDING])
@pytest.mark.parametrize("after_prefill", [False, True])
def test_pausing_both_in_the_middle_of_a_transfer_leaves_no_old_kv(kind, after_prefill):
    pair = Pair(after_prefill=after_prefill, chunk=40, prefill_spans=True)
    sender, reply = pair.submit(tokens(200))
    pair.until(sender, kind)
    for rig in pair.prefill, pair.decode:
        retract_and_flush(rig)
    pair.talk()
    pair.change_weights("v2")
    for rig in pair.prefill, pair.decode:
        rig.send(ContinueReq(2))
    pair.finish()
    assert (len(reply.tokens), reply.finish_info.prefill_spans) == (4, [WeightSpan("v2", 0, 200)])


def test_a_paused_prefill_worker_sends_every_page_again():
    pair = Pair(chunk=40, prefill_spans=True)
    sender, reply = pair.submit(tokens(100))
    pair.until(sender, ListKind.CHUNKED)
    pair.talk()
    retract_and_flush(pair.prefill)
    pair.prefill.change_weights("v2")
    pair.prefill.send(ContinueReq(2))
    pair.finish()
    assert (reply.finish_info.prefill_spans, pair.decode.snapshot.totals.prefill_tokens) == (
        [WeightSpan("v2", 0, 100)],
        0,
    )


def test_a_decode_worker_speculates_over_received_kv():
    pair = Pair(decode={"max_draft_tokens": 4})
    _, reply = pair.submit(tokens(40), 60)
    pair.finish()
    assert reply.finish_info.drafts.accepted > 0


def test_a_request_that_gave_way_does_not_preempt_one_that_is_being_restored():
    host_cache = FlakyHostCache(1000)
    earlier = Rig(host_cache=host_cache)
    earlier.submit(tokens(40, 1))
    earlier.finish()
    pair = Pair(attempts=9, prefill={"host_cache": host_cache, "pool": 64, "preemption_threshold": 0})
    unpaired = pair.to_prefill(pair.spec(tokens(40), priority=5))
    pair.run()
    sender, _ = pair.submit(tokens(40, 1))
    pair.until(sender, ListKind.RESTORING)
    pair.prefill.steps(5)
    assert (sender.was_in, unpaired.was_in) == (ListKind.RESTORING, ListKind.PD_BOOTSTRAP)
    assert pair.prefill.snapshot.totals.retractions == 0
