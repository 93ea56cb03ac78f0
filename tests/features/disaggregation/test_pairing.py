"""How peer requests pair, and what is transferred. Each rig's checker compares every output with a single server's."""

import pytest
from msgspec import structs

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind, Load
from headrace.core.messages import ReachedLength, TransferStats
from headrace.core.sampling import LogprobOptions, TokenLogprob
from headrace.features.disaggregation import base_connector
from headrace.features.disaggregation.decode import MISSING_PREFILL_VERSIONS
from headrace.features.disaggregation.peer_messages import Offer, TransferDone
from headrace.features.disaggregation.prefill import PEER_MISMATCH, ROOM_TAKEN
from tests.sim.model import VOCAB, FakeConstraint
from tests.sim.network import PAGE_BYTES
from tests.sim.sides import weights_id
from tests.support.pair import Pair
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize("after_prefill", [False, True])
@pytest.mark.parametrize("new", [0, 1, 9])
@pytest.mark.parametrize(("length", "pages"), [(1, 1), (16, 1), (17, 2), (70, 5)])
def test_the_decode_worker_answers_without_reading_the_prompt(length, pages, new, after_prefill):
    pair = Pair(after_prefill=after_prefill, chunk=20)
    sender, reply = pair.submit(tokens(length), new, logprobs=LogprobOptions(prompt_start=0))
    pair.finish()
    assert (sender.tokens, sender.finish_info.reason) == (reply.tokens[:1], ReachedLength(0))
    assert (len(sender.prompt_logprobs), len(reply.logprobs)) == (length - 1, new)
    assert (sender.finish_info.transferred.nbytes, pair.decode.snapshot.totals.prefill_tokens) == (
        pages * PAGE_BYTES,
        0,
    )


def test_the_samples_of_a_prompt_are_hashed_once(monkeypatch):
    pair, prompt, hashed, digest = Pair(), tokens(40), [], base_connector._hash
    monkeypatch.setattr(base_connector, "_hash", lambda value: hashed.append(value) or digest(value))
    specs = [pair.spec(prompt) for _ in range(5)]
    replies = pair.decode.submit_specs(specs) + pair.prefill.submit_specs(specs)
    pair.finish()
    assert hashed.count(prompt) == 2  # once on each worker
    assert all(reply.tokens for reply in replies)


def test_the_lists_are_there_and_empty_on_an_ordinary_server():
    rig = Rig()
    rig.submit(tokens(40))
    rig.step()
    lists = {kind: stats.requests for kind, stats in rig.snapshot.lists.items() if kind.name.startswith("PD_")}
    assert list(lists.values()) == [0] * 6


def test_a_request_that_waits_for_its_peer_is_deferred_and_holds_nothing():
    pair = Pair()
    replies = pair.to_prefill(pair.spec(tokens(40))), pair.to_decode(pair.spec(tokens(40)))
    pair.run()
    assert [reply.was_in.load for reply in replies] == [Load.DEFERRED, Load.DEFERRED]
    assert (pair.prefill.snapshot.pool.used, pair.decode.snapshot.pool.used) == (0, 0)


def test_pages_leave_as_chunks_finish():
    pair = Pair(chunk=40)
    sender, _ = pair.submit(tokens(100))
    pair.until(sender, ListKind.CHUNKED)
    pair.talk()
    (receiver,) = pair.decode_side.transport.ends[0].landings.values()
    assert (sender.was_in, receiver.received_pages) == (ListKind.CHUNKED, 2)
    pair.finish()
    assert sender.finish_info.transferred == TransferStats(7 * PAGE_BYTES, 1.5)


def test_prefill_complete_sets_nothing_aside_until_the_prompt_is_computed():
    pair = Pair(after_prefill=True, chunk=20)
    sender, reply = pair.submit(tokens(70))
    pair.until(sender, ListKind.PD_SENDING)
    assert (reply.was_in, pair.decode.snapshot.pool.used) == (ListKind.PD_PREALLOC, 0)
    pair.finish()
    _, again = pair.submit(tokens(70))
    pair.finish()
    assert again.last.cached_tokens == 64


@pytest.mark.parametrize("last", ["prefill", "decode"])
def test_either_grammar_may_compile_last(last):
    pair = Pair()
    _, reply = pair.submit(tokens(20), 9, grammar=Grammar("regex", "3"))
    for rig in sorted([pair.prefill, pair.decode], key=lambda rig: rig is getattr(pair, last)):
        rig.compiles[0].set_result(FakeConstraint("3"))
        pair.run()
    pair.finish()
    assert [token % 2 for token in reply.tokens] == [1, 0, 1, 0]


def test_either_worker_serves_a_request_without_a_peer():
    pair = Pair()
    replies = pair.submit(tokens(20), 5, bootstrap=None)
    pair.finish()
    assert ([len(reply.tokens) for reply in replies], pair.network.ends) == ([5, 5], [])


def test_received_kv_serves_no_other_request():
    pair = Pair()
    pair.submit(tokens(40))
    pair.finish()
    other = pair.decode.submit(tokens(40))
    pair.finish()
    assert other.last.cached_tokens == 0


def test_a_room_serves_one_pair_at_a_time():
    pair = Pair()
    _, first = pair.submit(tokens(20), room=7)
    intruders = pair.submit(tokens(30), room=7)
    pair.finish()
    _, later = pair.submit(tokens(30), room=7)
    pair.finish()
    assert all(ROOM_TAKEN.message in reply.finish_info.reason.message for reply in intruders)
    assert (len(first.tokens), len(later.tokens)) == (4, 4)


@pytest.mark.parametrize("differs", ["prompt", "adapter"])
def test_peer_requests_that_differ_both_get_a_400(differs):
    pair = Pair()
    pair.prefill_side.weights.adapters[1], pair.decode_side.weights.adapters[1] = b"one", b"another"
    spec = pair.spec(tokens(20), adapter=int(differs == "adapter"))
    others = {"prompt": {"prompt": tokens(21)}, "adapter": {}}
    replies = pair.to_prefill(spec), pair.to_decode(structs.replace(spec, **others[differs]))
    pair.finish()
    assert all(
        PEER_MISMATCH.message in r.finish_info.reason.message and r.finish_info.reason.status == 400 for r in replies
    )


def test_prompt_spans_are_never_guessed():
    pair = Pair(decode={"prefill_spans": True})
    _, reply = pair.submit(tokens(20))
    pair.finish()
    assert reply.finish_info.reason == MISSING_PREFILL_VERSIONS


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (TransferDone(0, [VOCAB], [], "v", 0, None, weights_id()), "first token"),
        (TransferDone(0, [1, 2], [], "v", 0, None, weights_id()), "first token"),
        (TransferDone(0, [1], [TokenLogprob(1, 0.0)], "v", 0, None, weights_id()), "logprobs"),
        (TransferDone(0, [1], [], "v", 21, None, weights_id()), "cached tokens"),
        (TransferDone(0, [1], [], "v", 0, [], weights_id()), "weight spans"),
        (Offer(0), "out of turn"),
    ],
)
def test_a_message_that_cannot_be_right_fails_its_own_request_alone(message, words):
    pair = Pair()
    _, reply = pair.submit(tokens(20))
    _, bystander = pair.submit(tokens(20, 1))
    pair.until(reply, ListKind.PD_RECEIVING)
    pair.prefill_side.transport.send(0, message)
    pair.talk()
    pair.finish()
    assert words in reply.finish_info.reason.message
    assert (reply.tokens, len(bystander.tokens)) == ([], 4)
