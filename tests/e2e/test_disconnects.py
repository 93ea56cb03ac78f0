import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support.server import wait_until

ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}
SHORT = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 0}


def send_without_reading(server, path, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


def live(server):
    return sum(server.load()["queues"].values())


def finish_type(frames):
    return [*frames][-1]["meta_info"]["finish_reason"]["type"]


def test_a_closed_stream_frees_its_slot_for_the_next_request(two_slots):
    with ThreadPoolExecutor() as pool, two_slots.stream(text="a", sampling_params=ENDLESS):
        with two_slots.stream(text="b", sampling_params=ENDLESS) as frames:
            next(frames)
            waiting = pool.submit(two_slots.generate, text="c", sampling_params=SHORT)
            wait_until(lambda: two_slots.load()["num_waiting_reqs"] == 1)
        assert len(waiting.result()["output_ids"]) == 4


@pytest.mark.parametrize(
    ("path", "body", "samples"),
    [
        ("/generate", {"text": ["a", "b", "c"], "rid": ["x", "y", "z"], "sampling_params": ENDLESS}, 3),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "max_tokens": 100_000, "ignore_eos": True}, 4),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}, 1),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_aborts_every_sample_and_still_counts(two_slots, path, body, samples, stream):
    before = two_slots.metrics()
    with send_without_reading(two_slots, path, body | {"stream": stream}):
        wait_until(lambda: live(two_slots) == samples)
    aborted = before("num_aborted_requests_total") + samples
    wait_until(lambda: two_slots.metrics()("num_aborted_requests_total") == aborted)
    assert two_slots.metrics()("num_requests_total") == before("num_requests_total") + samples


def test_clients_may_leave_at_any_point_of_a_chunked_prefill(two_slots):
    for index in range(20):
        steps = two_slots.load()["total_prefill_steps"] + index % 8
        body = {"input_ids": [100 + index] * 200, "sampling_params": ENDLESS, "stream": index % 2 == 0}
        with send_without_reading(two_slots, "/generate", body):
            while two_slots.load()["total_prefill_steps"] < steps:
                pass
    wait_until(lambda: live(two_slots) == 0)


def test_two_slots_and_seven_requests_read_a_pressure_of_two_and_a_half(two_slots):
    with ExitStack() as clients:
        for _ in range(7):
            clients.enter_context(two_slots.stream(text="a", sampling_params=ENDLESS))
        wait_until(lambda: two_slots.load()["queues"]["decoding"] == 2)
        metric = two_slots.metrics()
        assert metric("scheduler_queue_pressure", reason="capacity") == 2.5
        assert metric("scheduler_queue_pressure", reason="deferred") == 0
        assert (metric("num_running_reqs"), metric("num_queue_reqs")) == (2, 5)
        assert metric("num_used_tokens") > 0
        assert [(old["num_reqs"], old["num_waiting_reqs"]) for old in two_slots.http.get("/get_load").json()] == [
            (7, 5)
        ]
        assert two_slots.http.get("/health").status_code == 200
        assert two_slots.http.post("/flush_cache").status_code == 400
    gauges = ("scheduler_queue_pressure", "num_running_reqs", "num_queue_reqs", "num_used_tokens")
    wait_until(lambda: not any(map(two_slots.metrics(), gauges)))


def test_an_abort_hits_its_id_and_no_longer_one(two_slots):
    with ExitStack() as clients:
        a1, a10, a11 = (
            clients.enter_context(two_slots.stream(text="a", rid=rid, sampling_params=ENDLESS))
            for rid in ("a1", "a10", "a11")
        )
        assert two_slots.post("/abort_request", {"rid": ""}).status_code == 200
        assert live(two_slots) == 3
        two_slots.post("/abort_request", {"rid": "a1"})
        assert (finish_type(a1), live(two_slots)) == ("abort", 2)
        two_slots.post("/abort_request", {"rid": "a1", "prefix": True})
        assert (finish_type(a10), finish_type(a11)) == ("abort", "abort")


def test_an_aborted_request_returns_what_it_has(two_slots):
    with ThreadPoolExecutor() as pool:
        generated = two_slots.metrics()("realtime_tokens_total", mode="decode")
        pending = pool.submit(two_slots.generate, text="a", sampling_params=ENDLESS)
        wait_until(lambda: two_slots.metrics()("realtime_tokens_total", mode="decode") > generated + 2)
        two_slots.post("/abort_request", {"abort_all": True})
    reply = pending.result()
    reason = reply["meta_info"]["finish_reason"]
    assert (reason["type"], reason["status_code"]) == ("abort", None)
    assert reply["meta_info"]["weight_versions"][0]["end"] == len(reply["output_ids"]) > 2


def test_an_openai_stream_is_aborted_by_the_id_in_its_chunks(two_slots):
    with two_slots.stream("/v1/completions", prompt="a", n=2, max_tokens=100_000, ignore_eos=True) as chunks:
        two_slots.post("/abort_request", {"rid": next(chunks)["id"]})
        reasons = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    assert [reason for reason in reasons if reason] == ["abort", "abort"]


def test_a_live_id_is_refused_and_then_free_again(two_slots):
    with two_slots.stream(text="a", rid="reused", sampling_params=ENDLESS) as frames:
        second = two_slots.post("/generate", {"text": "b", "rid": "reused"})
        assert second.status_code == 400 and "rid" in second.text
        assert next(frames)["meta_info"]["finish_reason"] is None and live(two_slots) == 1
        two_slots.post("/abort_request", {"rid": "reused"})
        assert finish_type(frames) == "abort"
    assert len(two_slots.generate(text="b", rid="reused", sampling_params=SHORT)["output_ids"]) == 4
