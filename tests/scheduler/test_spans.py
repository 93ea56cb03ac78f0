"""Weight version spans, over the output tokens and over the prompt's KV. The rig checks every answer."""

import pytest

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq, ContinueReq, FlushReq, PauseReq, ReleaseReplyReq, Stopped
from headrace.core.sampling import StopRule
from headrace.core.weight_messages import ReleaseMemoryReq, ResumeMemoryReq, UpdateFromDiskReq
from headrace.features.diffusion.algorithms import LowConfidence
from headrace.scheduler.intake import QUEUE_FULL
from tests.sim.diffusion import DiffusionSide
from tests.sim.hicache import FlakyHostCache
from tests.sim.model import FakeConstraint
from tests.support.pair import Pair
from tests.support.rig import Rig, tokens


def make_rig(kind=Rig, **config):
    return kind(weight_version="v1", prefill_spans=True, **config)


def spans_of(reply):
    """Returns the output's weight spans and the prefill's."""
    both = reply.finish_info.weight_spans, reply.finish_info.prefill_spans
    return tuple(spans and [(span.version, span.start, span.end) for span in spans] for spans in both)


# Each case leaves a request in its list, and returns how to get it out and the spans to expect.
def in_grammar(rig):
    reply = rig.submit(tokens(40), 6, grammar=Grammar("regex", "9"))
    return reply, lambda: rig.compiles[0].set_result(FakeConstraint("9")), [("v2", 0, 6)], [("v2", 0, 40)]


def in_waiting(rig):
    reply = rig.submit(tokens(12), 4)
    rig.steps(2)
    rig.send(PauseReq(0, "retract"))
    rig.run()
    return reply, lambda: rig.send(ContinueReq(1)), [("v1", 0, 2), ("v2", 2, 4)], [("v2", 0, 12)]


def in_chunked(rig):
    reply = rig.submit(tokens(40), 6)
    rig.step()
    return reply, None, [("v2", 0, 6)], [("v1", 0, 20), ("v2", 20, 40)]


def in_prefill_launched(rig):
    reply = rig.submit(tokens(40), 6)
    rig.steps(2)
    return reply, None, [("v1", 0, 1), ("v2", 1, 6)], [("v1", 0, 40)]


def in_decoding(rig):
    reply = rig.submit(tokens(40), 6)
    rig.steps(4)
    return reply, None, [("v1", 0, 3), ("v2", 3, 6)], [("v1", 0, 40)]


def in_dllm(rig):
    reply = rig.submit(tokens(40), 8)
    rig.steps(2)
    return reply, None, [("v1", 0, 4), ("v2", 4, 8)], None


def in_restoring(rig):
    rig.submit(tokens(40), 1)
    rig.run()
    rig.send(FlushReq(0))
    reply = rig.submit(tokens(40), 6)
    rig.step()
    return reply, None, [("v2", 0, 6)], [("v1", 0, 32), ("v2", 32, 40)]


def in_staging(rig):
    reply = rig.submit(tokens(40), 6)
    rig.steps(3)
    return reply, None, [("v1", 0, 1), ("v2", 1, 6)], [("v1", 0, 40)]


def in_parked(rig):
    rig.park_chains()
    _, reply = (rig.submit_link(index, tokens(40, index), 6) for index in range(2))
    rig.steps(4)
    return reply, None, [("v2", 0, 6)], [("v2", 0, 40)]


def in_withheld(rig):
    reply = rig.submit(tokens(40), 6, withhold=True)
    rig.run()
    return reply, lambda: rig.send(ReleaseReplyReq(reply.spec.serial)), [("v1", 0, 6)], [("v1", 0, 40)]


def in_bootstrap(pair):
    spec = pair.spec(tokens(40), 6)
    reply = pair.to_prefill(spec)
    return reply, lambda: pair.to_decode(spec), [("v2", 0, 1)], [("v2", 0, 40)]


def in_sending(pair):
    reply, _ = pair.submit(tokens(40), 6)
    pair.until(reply, ListKind.PD_SENDING)
    return reply, None, [("v1", 0, 1)], [("v1", 0, 40)]


def in_prealloc(pair):
    spec = pair.spec(tokens(40), 6)
    reply = pair.to_decode(spec)
    return reply, lambda: pair.to_prefill(spec), [("v2", 0, 6)], [("v2", 0, 40)]


def in_receiving(pair):
    sender, reply = pair.submit(tokens(40), 6)
    pair.until(sender, ListKind.PD_SENDING)
    return reply, None, [("v1", 0, 1), ("v2", 1, 6)], [("v1", 0, 40)]


def in_retracted(pair):
    reply, _, *spans = in_held(pair)
    pair.decode.submit(tokens(1000), 1, priority=1)  # leaves it no room
    pair.decode.send(ContinueReq(1))
    pair.decode.step()
    return reply, None, *spans


def in_held(pair):
    _, reply = pair.submit(tokens(40), 6)
    pair.until(reply, ListKind.DECODING)
    pair.decode.steps(2)
    pair.decode.send(PauseReq(0, "retract"))
    pair.decode.send(FlushReq(2, timeout=1.0))
    pair.decode.run()
    return reply, lambda: pair.decode.send(ContinueReq(1)), [("v1", 0, 3), ("v2", 3, 6)], [("v2", 0, 40)]


PAIRED_CASES = {
    ListKind.PD_BOOTSTRAP: in_bootstrap,
    ListKind.PD_SENDING: in_sending,
    ListKind.PD_PREALLOC: in_prealloc,
    ListKind.PD_RECEIVING: in_receiving,
    ListKind.PD_RETRACTED: in_retracted,
    ListKind.PD_HELD: in_held,
}
CASES = PAIRED_CASES | {
    ListKind.GRAMMAR: in_grammar,
    ListKind.WAITING: in_waiting,
    ListKind.CHUNKED: in_chunked,
    ListKind.PREFILL_LAUNCHED: in_prefill_launched,
    ListKind.DECODING: in_decoding,
    ListKind.DLLM: in_dllm,
    ListKind.RESTORING: in_restoring,
    ListKind.HISPARSE_STAGING: in_staging,
    ListKind.PARKED: in_parked,
    ListKind.WITHHELD: in_withheld,
}


@pytest.mark.parametrize("change", ["relabel", "change_weights"])
@pytest.mark.parametrize("kind", ListKind)
def test_a_request_in_any_list_gets_exact_spans(kind, change):
    assert kind in CASES, f"Add a case that changes the version while a request is in {kind}."
    host_cache = FlakyHostCache(100) if kind is ListKind.RESTORING else None
    rig = make_rig(Pair if kind in PAIRED_CASES else Rig, chunk=20, in_flight=2, host_cache=host_cache)
    if kind is ListKind.HISPARSE_STAGING:
        rig = make_rig(chunk=20, device_pool=64)
    if kind is ListKind.DLLM:
        rig = Rig(weight_version="v1", chunk=20, block=4, side=DiffusionSide(LowConfidence(threshold=0)))
    reply, let_out, *expected = CASES[kind](rig)
    if host_cache and change == "change_weights":
        expected[1] = [("v2", 0, 40)]  # the request has not started, so it takes no KV from the old weights
    assert reply.was_in is kind
    getattr(rig, change)("v2")
    if let_out:
        let_out()
    rig.finish()
    assert spans_of(reply) == tuple(expected)


def test_equal_neighbours_merge_and_empty_spans_vanish():
    rig = make_rig()
    reply = rig.submit(tokens(4), 7)
    for steps, version in [(1, "v1"), (1, None), (1, "v2"), (0, "v1"), (1, "v3"), (2, "v1")]:
        rig.steps(steps)
        rig.change_weights(version)
    rig.finish()
    assert spans_of(reply)[0] == [("v1", 0, 4), ("v3", 4, 6), ("v1", 6, 7)]


def test_a_stop_token_counts_and_the_step_behind_it_does_not():
    alone = make_rig()
    known = alone.submit(tokens(4), 3)
    alone.finish()
    rig = make_rig(in_flight=2)
    reply = rig.submit(tokens(4), stop=StopRule(9, token_ids=frozenset(known.tokens[2:])))
    rig.steps(3)
    rig.relabel("v2")
    rig.finish()
    assert (reply.finish_info.reason, reply.last.weight_version) == (Stopped(known.tokens[2]), "v1")
    assert (spans_of(reply)[0], rig.runner.plans[-1].weight_version) == ([("v1", 0, 3)], "v2")


def test_an_abort_while_retracted_keeps_the_spans_so_far():
    rig = make_rig()
    reply = rig.submit(tokens(4), 9)
    rig.steps(3)
    rig.send(PauseReq(0, "retract"))
    rig.change_weights("v2")
    rig.send(AbortReq(abort_all=True))
    assert (spans_of(reply), reply.last.weight_version) == (([("v1", 0, 3)], [("v1", 0, 4)]), "v1")


@pytest.mark.parametrize(("new", "prefill_spans"), [(0, [("v1", 0, 20)]), (5, None)])
def test_no_output_is_one_empty_span_under_the_present_label(new, prefill_spans):
    rig = make_rig(chunk=20)
    reply = rig.submit(tokens(20 + new), new, withhold=True)
    rig.step()
    rig.relabel("v2")
    rig.send(AbortReq(abort_all=True))
    assert (spans_of(reply), reply.last.weight_version) == (([("v2", 0, 0)], prefill_spans), "v2")


def test_a_prefix_cache_hit_keeps_the_labels_of_its_kv_even_inside_a_page():
    rig = make_rig()
    first = rig.submit(tokens(20), 14)
    rig.steps(3)
    rig.relabel("v2")
    rig.run()
    rig.relabel("v3")
    second, sharing_its_step = rig.submit_call(2, first.spec.prompt + first.tokens + tokens(20))
    rig.finish()
    assert (second.last.cached_tokens, sharing_its_step.last.cached_tokens) == (32, 48)
    assert spans_of(second)[1] == spans_of(sharing_its_step)[1] == [("v1", 0, 22), ("v2", 22, 32), ("v3", 32, 54)]


def test_nobody_reuses_the_kv_that_a_survivor_of_an_update_releases():
    rig = make_rig()
    rig.submit(tokens(40), 20)
    rig.steps(3)
    rig.change_weights("v2")
    rig.run()
    later = rig.submit(tokens(40))
    rig.finish()
    assert (later.last.cached_tokens, spans_of(later)[1]) == (0, [("v2", 0, 40)])


def test_a_retract_pause_that_meets_an_update_leaves_no_old_kv():
    rig = make_rig(in_flight=2)
    reply = rig.submit(tokens(40), 6)
    rig.steps(2)
    rig.send(UpdateFromDiskReq(0, "good", "v2"))
    rig.send(PauseReq(1, "retract"))
    rig.run()
    assert ({answer.call for answer in rig.control_replies}, rig.snapshot.pool.evictable) == ({0, 1}, 0)
    rig.send(ContinueReq(2))
    rig.finish()
    assert spans_of(reply) == ([("v1", 0, 2), ("v2", 2, 6)], [("v2", 0, 40)])


def test_sleep_outlasts_a_continue_and_queues_like_a_pause():
    rig = make_rig(max_queued_requests=1)
    rig.send(ReleaseMemoryReq(0, ("kv_cache",)))
    rig.send(ContinueReq(1))
    queued, refused = rig.submit(tokens(4)), rig.submit(tokens(4))
    assert (rig.step(), refused.finish_info.reason) == (False, QUEUE_FULL)
    rig.send(ResumeMemoryReq(2, ("kv_cache",)))
    rig.finish()
    assert len(queued.tokens) == 4
