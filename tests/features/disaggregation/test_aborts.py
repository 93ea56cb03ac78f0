"""Whatever ends a request also ends its peer request, and frees the KV of both."""

import pytest

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, AbortReq, RefusedReq
from tests.sim.network import LINK_LOST, SILENT_TICKS
from tests.support.pair import Pair
from tests.support.rig import tokens

CAUSE = Aborted("It was too hot.", 503)
ROLES = ["prefill", "decode"]


def relayed(role):
    return Aborted(f"The request ended on its {role} worker: It was too hot.", 503)


def test_a_request_that_only_the_decode_worker_has_seen_is_freed_at_once():
    pair = Pair()
    reply = pair.to_decode(pair.spec(tokens(40)))
    pair.run()
    pair.decode.send(AbortReq(""))
    assert reply.finish_info is None
    pair.decode.send(AbortReq(reply.spec.rid))
    assert isinstance(reply.finish_info.reason, Aborted)
    pair.decode.finish()


@pytest.mark.parametrize("after_prefill", [False, True])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("kind", [ListKind.PD_BOOTSTRAP, ListKind.CHUNKED, ListKind.PD_SENDING])
def test_the_peer_ends_with_the_cause_and_needs_no_step(kind, role, after_prefill):
    pair = Pair(after_prefill=after_prefill, chunk=40)
    sender, receiver = pair.submit(tokens(200))
    pair.until(sender, kind)
    getattr(pair, role).send(AbortReq(sender.spec.rid, reason=CAUSE))
    pair.talk()
    assert (receiver if role == "prefill" else sender).finish_info.reason == relayed(role)
    pair.finish()


@pytest.mark.parametrize("peer_is_first", [False, True])
@pytest.mark.parametrize("role", ROLES)
def test_a_refusal_ends_the_peer_whichever_comes_first(role, peer_is_first):
    pair = Pair()
    spec = pair.spec(tokens(40))
    submit = pair.to_decode if role == "prefill" else pair.to_prefill
    peer = submit(spec) if peer_is_first else None
    pair.run()
    getattr(pair, role).send(RefusedReq(spec.bootstrap, CAUSE))
    pair.run()
    peer = peer or submit(spec)
    pair.finish()
    assert peer.finish_info.reason == relayed(role)


def test_a_silent_peer_keeps_no_page_and_its_late_writes_land_nowhere():
    pair = Pair(decode={"pool": 64}, chunk=16)
    unheard = []
    for stem in range(8):  # six times the pool
        sender, reply = pair.submit(tokens(48, stem))
        pair.until(sender, ListKind.PD_SENDING if stem % 2 else ListKind.CHUNKED)
        assert reply.was_in is ListKind.PD_RECEIVING
        unheard += [(stem, page, pair.prefill.runner.read_page(0, page)) for page in range(3)]
        pair.decode.send(AbortReq(reply.spec.rid))
        assert pair.decode.snapshot.pool.used == 0
        pair.talk()
    _, tenant = pair.submit(tokens(48, 9), 12)
    pair.until(tenant, ListKind.DECODING)
    for frame in unheard:
        pair.decode_side.transport.ends[0].receive(*frame)
    pair.finish()
    assert (len(tenant.tokens), pair.decode.snapshot.totals.prefill_tokens) == (12, 0)


def test_a_lost_connection_frees_both_sides_and_spares_those_past_their_transfer():
    pair = Pair(chunk=40)
    _, past = pair.submit(tokens(20), 50)
    pair.until(past, ListKind.DECODING)
    caught = pair.submit(tokens(200, 1))
    pair.until(caught[0], ListKind.CHUNKED)
    pair.network.cut(pair.network.ends[0], noticed_after=SILENT_TICKS)
    pair.finish()
    assert [reply.finish_info.reason for reply in caught] == [Aborted(LINK_LOST, 500)] * 2
    assert (len(past.tokens), pair.decode.snapshot.totals.transfer_failures) == (50, 1)


@pytest.mark.parametrize("peer_is_first", [False, True])
def test_a_peer_that_was_unreachable_learns_which_requests_failed_meanwhile(peer_is_first):
    pair = Pair(attempts=1)
    listeners, pair.network.listeners = pair.network.listeners, {}
    specs = [pair.spec(tokens(40, stem)) for stem in range(2)]
    for spec in specs:  # each on a connection of its own
        failed = pair.to_decode(spec)
        pair.run()
        assert failed.finish_info.reason.message == LINK_LOST
    pair.network.listeners = listeners
    peers = [pair.to_prefill(spec) for spec in specs if peer_is_first]
    _, later = pair.submit(tokens(40, 2))
    pair.run()
    peers = peers or [pair.to_prefill(spec) for spec in specs]
    pair.finish()
    told = Aborted(f"The request ended on its decode worker: {LINK_LOST}", 500)
    assert ([peer.finish_info.reason for peer in peers], len(later.tokens)) == ([told, told], 4)


def test_a_restarted_peer_works_again():
    pair = Pair()
    _, caught = pair.submit(tokens(40))
    pair.until(caught, ListKind.PD_RECEIVING)
    pair.network.leave(pair.prefill_side.transport)
    pair.start_prefill()
    pair.finish()
    _, later = pair.submit(tokens(40))
    pair.finish()
    assert (caught.finish_info.reason.message, len(later.tokens)) == (LINK_LOST, 4)
