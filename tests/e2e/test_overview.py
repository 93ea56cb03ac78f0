"""`/requests` of a server whose engine is a thread."""

import msgspec
import pytest

from headrace.core.list_kind import ListKind
from headrace.service.telemetry.overview import Overview
from tests.support.faulty_server import STUCK_PROMPT
from tests.support.server import wait_until

ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}
SHORT = {"max_new_tokens": 4, "ignore_eos": True}
PLAIN = ["waiting", "chunked", "prefill_launched", "decoding"]


def overview(server, **query):
    return msgspec.json.decode(server.http.get("/requests", params=query).content, type=Overview)


def listed(server, name, **query):
    return next(each for each in overview(server, **query).lists if each.name == name)


def test_live_requests_say_where_they_are_and_why(two_slots):
    with two_slots.stream(input_ids=[[5, 6, 7]] * 70, rid="crowd", sampling_params=ENDLESS):
        wait_until(lambda: listed(two_slots, "decoding").count == 2)
        seen = overview(two_slots)
        lists = {each.name: each for each in seen.lists}
        assert list(lists) == [kind.value for kind in ListKind]
        assert (lists["waiting"].count, len(lists["waiting"].requests)) == (68, 50)
        assert seen.queue_pressure.capacity == 34 == two_slots.metrics()("scheduler_queue_pressure", reason="capacity")
        assert seen.kv.used > 0 and seen.kv.used + seen.kv.cached + seen.kv.free == seen.kv.capacity

        head, runner = lists["waiting"].requests[0], lists["decoding"].requests[0]
        assert (head.rid, head.waits_for, head.prompt_tokens) == ("crowd_2", "a batch slot", 3)
        assert 0 < head.seconds_in_list <= head.age and head.output_tokens == head.computed_tokens == 0
        assert [stay.list for stay in runner.path] == PLAIN and runner.computed_tokens == 2 + runner.output_tokens

        assert [each.rid for each in listed(two_slots, "waiting", rid="crowd_69").requests] == ["crowd_69"]
        assert len(listed(two_slots, "waiting", rid="crowd", limit=1000).requests) == 68
        assert not listed(two_slots, "waiting", rid="crow").requests


def test_a_finished_request_keeps_its_timeline_and_moves_the_counters(server):
    before = overview(server)
    server.generate(input_ids=list(range(20)), rid="kept \n<b>é", sampling_params=SHORT)
    after = overview(server, rid="kept \n<b>é")
    (done,) = after.recent
    assert (done.finish_reason, done.prompt_tokens, done.output_tokens, done.status) == ("length", 20, 4, None)
    assert [stay.list for stay in done.path] == PLAIN
    assert done.path[-1].after <= done.first_token_seconds <= done.age and before.time < done.ended_at < after.time
    assert after.counters.generated_tokens - before.counters.generated_tokens == 4
    assert after.counters.finished_requests - before.counters.finished_requests == 1
    assert after.first_token.count - before.first_token.count == 1
    assert after.inter_token.count - before.inter_token.count == 3
    assert overview(server, limit=1).recent == [done]


def test_no_text_of_a_request_is_shown(server):
    server.generate(text="A classified plan", sampling_params=SHORT | {"stop": "classified"})
    refused = server.post("/generate", {"text": "a", "rid": "bad", "sampling_params": {"regex": "(classified"}})
    assert refused.status_code == 400
    assert [(each.finish_reason, each.status) for each in overview(server, rid="bad").recent] == [("abort", 400)]
    assert "classified" not in server.http.get("/requests").text


def test_the_id_that_opens_a_stored_response_is_not_shown(server):
    secret = server.post("/v1/responses", {"input": "Hello", "max_output_tokens": 2}).json()["id"]
    assert len(overview(server, rid=secret).recent) == 1
    assert secret.removeprefix("resp_") not in server.http.get("/requests").text


@pytest.mark.parametrize("limit", ["-1", "1001", "many"])
def test_a_bad_limit_is_named(server, limit):
    response = server.http.get("/requests", params={"limit": limit})
    assert response.status_code == 400 and "`limit`" in response.text


def test_a_stuck_step_holds_up_no_overview(faulty):
    server, release = faulty
    with server.stream(input_ids=STUCK_PROMPT, rid="stuck", sampling_params=SHORT) as frames:
        wait_until(lambda: listed(server, "prefill_launched").count)
        assert [each.rid for each in listed(server, "prefill_launched").requests] == ["stuck"]
        assert overview(server).problem is None
        release()
        assert list(frames)
