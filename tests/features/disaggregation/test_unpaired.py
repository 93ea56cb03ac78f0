"""An unpaired request times out, and a pair that is merely slow never does."""

import pytest
from msgspec import structs

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq, Bootstrap, ContinueReq, ExpectReq, PauseReq
from headrace.features.disaggregation import connection_pool
from headrace.features.disaggregation.decode import TOO_MANY_CONNECTIONS
from headrace.features.disaggregation.prefill import NO_DECODE_REQUEST, NO_PREFILL_REQUEST
from headrace.features.disaggregation.rooms import PAIRING_TIMEOUT_SECONDS, TOMBSTONE_SECONDS
from tests.sim.model import FakeConstraint
from tests.sim.network import LINK_LOST
from tests.sim.sides import HOST, PrefillSide
from tests.support.pair import PORT, Pair
from tests.support.rig import Rig, tokens

ROLES = ["prefill", "decode"]
OTHER = {"prefill": "decode", "decode": "prefill"}
CAUSES = {"prefill": NO_DECODE_REQUEST.message, "decode": NO_PREFILL_REQUEST.message}


def wait(pair, seconds):
    """Neither worker takes a turn meanwhile, as if both were in a long step."""
    for _ in range(int(seconds)):
        pair.prefill.now = pair.decode.now = pair.prefill.now + 1
        pair.network.tick()
        pair.talk()


def submit(pair, role, spec):
    reply = getattr(pair, role).submit_specs([spec])[0]
    pair.talk()
    return reply


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("role", ROLES)
def test_a_request_whose_peer_never_comes_ends_within_30_seconds(role, paused):
    pair = Pair(attempts=1)
    spec = pair.spec(tokens(40))
    if paused:
        pair.prefill.send(PauseReq(0, "in_place"))
    reply = submit(pair, role, spec)
    pair.run()
    wait(pair, PAIRING_TIMEOUT_SECONDS - 1)
    assert reply.finish_info is None
    wait(pair, 1)
    assert PAIRING_TIMEOUT_SECONDS < 30 and reply.finish_info.reason.status == 500
    assert reply.finish_info.reason.message.endswith(CAUSES[role])
    assert getattr(pair, role).snapshot.totals.bootstrap_failures == 1
    assert submit(pair, OTHER[role], spec).finish_info.reason.status == 500
    pair.finish()


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("slow", ROLES)
def test_a_request_waits_for_a_peer_that_is_being_prepared(slow, is_first):
    pair = Pair()
    spec = pair.spec(tokens(40))
    waiting = None if is_first else submit(pair, OTHER[slow], spec)
    getattr(pair, slow).send(ExpectReq(7, [spec.bootstrap]))
    pair.talk()
    waiting = waiting or submit(pair, OTHER[slow], spec)
    wait(pair, 1000)
    replies = {slow: submit(pair, slow, spec), OTHER[slow]: waiting}
    getattr(pair, slow).send(ExpectReq(7))
    pair.finish()
    assert [len(replies[role].tokens) for role in ROLES] == [1, 4]


@pytest.mark.parametrize("slow", ROLES)
def test_a_request_ends_once_that_peer_is_given_up(slow):
    pair = Pair()
    spec = pair.spec(tokens(40))
    getattr(pair, slow).send(ExpectReq(7, [spec.bootstrap]))
    waiting = submit(pair, OTHER[slow], spec)
    wait(pair, 100)
    getattr(pair, slow).send(ExpectReq(7))
    pair.talk()
    wait(pair, PAIRING_TIMEOUT_SECONDS)
    assert waiting.finish_info.reason.message.endswith(CAUSES[OTHER[slow]])


def test_a_decode_workers_withdrawal_does_not_extend_its_own_wait():
    pair = Pair()
    spec = pair.spec(tokens(40))
    pair.decode.send(ExpectReq(7, [spec.bootstrap]))
    waiting = submit(pair, "decode", spec)
    wait(pair, 10)
    pair.decode.send(ExpectReq(7))
    pair.talk()
    wait(pair, PAIRING_TIMEOUT_SECONDS - 10)
    assert waiting.finish_info.reason.message.endswith(CAUSES["decode"])


def test_a_prefill_request_ends_with_a_decode_worker_that_had_yet_to_ask():
    pair = Pair()
    spec = pair.spec(tokens(40))
    pair.decode.send(ExpectReq(7, [spec.bootstrap]))
    waiting = submit(pair, "prefill", spec)
    pair.network.leave(pair.decode_side.transport)
    pair.talk()
    assert waiting.finish_info.reason.message == LINK_LOST


def test_word_of_a_slow_peer_reaches_the_replica_that_its_room_chooses():
    pair = Pair()
    pair.network.leave(pair.prefill_side.transport)
    _, pair.prefill = (Rig(side=PrefillSide(pair.network, PORT + rank, replicas=2)) for rank in range(2))
    pair.prefill.runner.origins = pair.decode.runner.origins
    spec = pair.spec(tokens(40), room=5)
    pair.decode.send(ExpectReq(7, [spec.bootstrap]))
    submit(pair, "prefill", spec)
    wait(pair, 100)
    reply = submit(pair, "decode", spec)
    pair.finish()
    assert len(reply.tokens) == 4


def test_the_first_ask_learns_of_an_abort_though_it_assumes_one_replica():
    pair = Pair()
    pair.network.leave(pair.prefill_side.transport)
    pair.prefill, _ = (Rig(side=PrefillSide(pair.network, PORT + rank, replicas=2)) for rank in range(2))
    spec = pair.spec(tokens(40), room=4)
    submit(pair, "prefill", spec)
    pair.prefill.send(AbortReq(spec.rid))
    (reply,) = pair.decode.submit_specs([spec])
    pair.network.tick(frames=lambda: 2)  # One frame sends the `Ask`, and the next delivers it.
    pair.prefill.now += 2 * TOMBSTONE_SECONDS  # A second `Ask` would come too late.
    pair.talk()
    assert reply.finish_info.reason.message.endswith("The request was aborted.")


@pytest.mark.parametrize("after_prefill", [False, True])
@pytest.mark.parametrize("cause", ["pause", "grammar", "queue"])
@pytest.mark.parametrize("slow", ROLES)
def test_a_slow_pair_never_times_out(slow, cause, after_prefill):
    pair = Pair(after_prefill=after_prefill, batch_slots=1)
    rig = getattr(pair, slow)
    if cause == "pause":
        rig.send(PauseReq(0, "retract"))
    if cause == "queue":
        rig.submit(tokens(20, 1), 500)
    _, reply = pair.submit(tokens(40), grammar=Grammar("regex", "3"))
    getattr(pair, OTHER[slow]).compiles[0].set_result(FakeConstraint("3"))
    if cause != "grammar":
        rig.compiles[0].set_result(FakeConstraint("3"))
    for _ in range(50):
        wait(pair, 1 if cause == "grammar" else 20)  # a compile has a deadline of its own
        pair.prefill.step(), pair.decode.step()
    assert reply.was_in in (ListKind.GRAMMAR, ListKind.WAITING, ListKind.PD_PREALLOC, ListKind.PD_RECEIVING)
    rig.send(ContinueReq(1))
    if cause == "grammar":
        rig.compiles[0].set_result(FakeConstraint("3"))
    pair.finish()
    assert len(reply.tokens) == 4


def test_a_decode_worker_closes_idle_connections_to_stay_within_its_limit(monkeypatch):
    monkeypatch.setattr(connection_pool, "MAX_CONNECTIONS", 2)
    pair = Pair()
    aliases = [Bootstrap(f"alias{index}", PORT, index) for index in range(4)]
    pair.network.listeners |= {(each.host, PORT): pair.network.listeners[HOST, PORT] for each in aliases}
    specs = [structs.replace(pair.spec(tokens(20)), bootstrap=each) for each in aliases]
    replies = [submit(pair, "decode", spec) for spec in specs[:3]]
    assert replies[2].finish_info.reason == TOO_MANY_CONNECTIONS
    submit(pair, "prefill", specs[0])
    pair.run()
    replies.append(submit(pair, "decode", specs[3]))
    for spec in specs[1], specs[3]:
        submit(pair, "prefill", spec)
    pair.finish()
    assert [len(reply.tokens) for reply in replies] == [4, 4, 0, 4]
    assert len(pair.decode_side.transport.ends) == 2
