"""Request timelines, and what the request listing says that each request waits for."""

from itertools import pairwise

import msgspec
import pytest

from headrace.core.constraint import Grammar
from headrace.core.list_kind import ListKind
from headrace.core.messages import AbortReq, ContinueReq, ListRequestsReq, PauseReq
from headrace.core.request_listing import RequestListing
from headrace.core.timeline import KEPT_AT_EACH_END, Timeline, TimelineEntry
from tests.support.rig import Rig, tokens

PLAIN = [ListKind.WAITING, ListKind.CHUNKED, ListKind.PREFILL_LAUNCHED, ListKind.DECODING]


def listing(rig, limit=10, rid=None):
    rig.send(ListRequestsReq(0, limit, rid))
    return msgspec.msgpack.decode(rig.control_replies.pop().document, type=RequestListing)


def waits(rig, kind=ListKind.WAITING):
    return [member.waits_for for member in listing(rig)[kind].members]


def test_a_timeline_has_each_list_with_its_entry_and_length():
    rig = Rig(chunk=16)
    rig.now = 10.0
    reply = rig.submit(tokens(40), 3)
    while not reply.finish_info:
        rig.now += 1
        rig.step()
    assert reply.finish_info.timeline == list(map(TimelineEntry, PLAIN, [10, 11, 13, 13], [1, 2, 0, 2]))


def test_an_abort_ends_the_timeline_where_the_request_was():
    rig = Rig()
    reply = rig.submit(tokens(4), grammar=Grammar("regex", "3"))
    rig.now = 3.0
    assert waits(rig, ListKind.GRAMMAR) == ["its grammar to compile"]
    rig.send(AbortReq("r0"))
    assert reply.finish_info.timeline == [TimelineEntry(ListKind.GRAMMAR, 0, 3)]


@pytest.mark.parametrize("entries", [1, 23, 24, 25, 26, 20_000])
def test_a_long_timeline_keeps_both_ends_and_every_second(entries):
    timeline = Timeline()
    for now in range(entries):
        timeline.enter(PLAIN[now % 4], now)
    kept = timeline.until(entries)
    whole = [TimelineEntry(PLAIN[now % 4], now, 1) for now in range(entries)]
    assert len(kept) <= 2 * KEPT_AT_EACH_END + len(PLAIN)
    assert kept[:KEPT_AT_EACH_END] == whole[:KEPT_AT_EACH_END] and kept[-KEPT_AT_EACH_END:] == whole[-KEPT_AT_EACH_END:]
    assert all(earlier.entered_at < later.entered_at for earlier, later in pairwise(kept))
    for kind in PLAIN:
        count = sum(entry.kind is kind for entry in whole)
        assert sum(entry.seconds for entry in kept if entry.kind is kind) == count
        assert sum(entry.times for entry in kept if entry.kind is kind) == count


def test_every_retraction_is_in_the_timeline():
    rig = Rig()
    reply = rig.submit(tokens(4), 60)
    while not reply.finish_info:
        rig.send(PauseReq(0, "retract"))
        rig.send(ContinueReq(0))
        rig.step()
    assert len(reply.finish_info.timeline) < 30
    assert sum(entry.times for entry in reply.finish_info.timeline if entry.kind is ListKind.WAITING) == 60


def test_those_beyond_the_free_batch_slots_wait_for_one():
    rig = Rig(batch_slots=2)
    rig.submit(tokens(4), 50)
    rig.step()
    rig.submit_call(3, tokens(4))
    assert waits(rig) == ["the next step", "a batch slot", "a batch slot"]
    assert waits(rig, ListKind.DECODING) == ["its next token"]


def test_a_head_that_does_not_fit_keeps_everyone_waiting_for_pages():
    rig = Rig(pool=128, chunk=128)
    rig.submit(tokens(80), 40)
    rig.step()
    rig.submit(tokens(80, 1))
    rig.submit(tokens(2, 2))
    assert waits(rig) == ["KV pages"] * 2
    rig.finish()


def test_a_long_prompt_keeps_the_next_waiting_for_the_token_budget():
    rig = Rig(chunk=16)
    rig.submit(tokens(100))
    rig.submit(tokens(4, 1))
    rig.step()
    assert waits(rig) == ["the step's token budget"]
    (member,) = listing(rig)[ListKind.CHUNKED].members
    assert (member.computed, member.waits_for) == (16, ListKind.CHUNKED.waits_for)


def test_a_pause_or_released_memory_stops_all_that_steps_would_serve():
    rig = Rig()
    rig.submit(tokens(4), 50)
    rig.step()
    rig.send(PauseReq(0, "in_place"))
    rig.submit(tokens(4))
    rig.submit(tokens(4), grammar=Grammar("regex", "3"))
    assert waits(rig) == waits(rig, ListKind.DECODING) == ["the pause to end"]
    assert waits(rig, ListKind.GRAMMAR) == [ListKind.GRAMMAR.waits_for]
    rig.scheduler.asleep = True
    assert waits(rig) == ["the released memory to be resumed"]


def test_a_listing_has_every_list_and_only_the_head_of_a_long_one():
    rig = Rig()
    rig.submit_call(100, tokens(4), parents=("batch",))
    rig.submit(tokens(4), priority=5)
    contents = listing(rig, 3)
    assert {kind: roll.count for kind, roll in contents.items()} == dict.fromkeys(ListKind, 0) | {ListKind.WAITING: 101}

    def serials(rid):
        return [member.serial for member in listing(rig, 3, rid)[ListKind.WAITING].members]

    assert (serials(None), serials("r9"), serials("batch"), serials("r")) == ([100, 0, 1], [9], [0, 1, 2], [])
