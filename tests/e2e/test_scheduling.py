"""Priorities, a full queue, timeouts and pauses."""

from contextlib import ExitStack

import pytest

from tests.e2e.conftest import LONG_CONTEXT
from tests.support.server import Server, wait_until

ENDLESS = {"max_new_tokens": 100_000, "ignore_eos": True}
ONE_SLOT = ["--max-running-requests", 1, "--max-total-tokens", 131072, "--json-model-override-args", LONG_CONTEXT]


@pytest.fixture(scope="module")
def priority_server(tiny_model):
    flags = ["--enable-priority-scheduling", "--default-priority-value", 0, "--max-queued-requests", 3]
    with Server(tiny_model, *ONE_SLOT, *flags) as server:
        yield server


@pytest.fixture
def prioritized(priority_server):
    """A server with one batch slot and a queue of three."""
    yield priority_server
    wait_until(lambda: not any(priority_server.load()["queues"].values()))
    priority_server.assert_healthy()


@pytest.fixture
def start():
    """Starts endless streams, and drops them when the test ends. It must come after the server's fixture."""
    with ExitStack() as clients:
        yield lambda server, params=ENDLESS, **body: clients.enter_context(
            server.stream(text="a", sampling_params=params, **body)
        )


def last_reason(frames):
    return [*frames][-1]["meta_info"]["finish_reason"]


def gauges(server, name, *priorities):
    metric = server.metrics()
    return [metric(name, priority=str(priority)) for priority in priorities]


def test_requests_start_by_priority_and_then_by_arrival(prioritized, start):
    next(start(prioritized, rid="first"))
    streams = {rid: start(prioritized, rid=rid, priority=int(rid[0])) for rid in ("1a", "1b", "2")}
    assert gauges(prioritized, "num_queue_reqs", "", 0, 1, 2) == [3, 0, 2, 1]
    assert gauges(prioritized, "num_running_reqs", "", 0, 1, 2) == [1, 1, 0, 0]
    for running, following in (("first", "2"), ("2", "1a"), ("1a", "1b")):
        prioritized.post("/abort_request", {"rid": running})
        assert next(streams[following])["output_ids"]
    metric = prioritized.metrics()
    assert metric("time_to_first_token_seconds_count", priority="2") >= 1
    assert metric("e2e_request_latency_seconds_count", priority="0", is_streaming="true") >= 1
    assert metric("queue_time_seconds_sum", priority="2") > 0 < metric("max_total_num_tokens", priority="")


def test_a_full_queue_refuses_an_equal_and_displaces_the_worst_for_a_better(prioritized, start):
    next(start(prioritized, priority=5))
    *_, worst = (start(prioritized, priority=priority) for priority in (3, 2, 2))
    for path, body in (("/generate", {"text": "a"}), ("/v1/completions", {"prompt": "a"})):
        for stream in (False, True):
            response = prioritized.post(path, body | {"priority": 2, "stream": stream})
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert "The request queue is full." in response.text
    start(prioritized, priority=4)
    reason = last_reason(worst)
    assert (reason["status_code"], reason["message"]) == (503, "The request is aborted by a higher priority request.")


def test_only_a_lead_past_the_threshold_preempts(prioritized, start):
    victim = start(prioritized, priority=0)
    next(victim)
    start(prioritized, priority=10, rid="close")
    steps = prioritized.metrics()("realtime_tokens_total", mode="decode")
    wait_until(lambda: prioritized.metrics()("realtime_tokens_total", mode="decode") > steps + 2)
    assert gauges(prioritized, "num_running_reqs", 0, 10) == [1, 0]
    prioritized.post("/abort_request", {"rid": "close"})
    assert prioritized.post("/v1/completions", {"prompt": "a", "max_tokens": 2, "priority": 11}).status_code == 200
    assert any(frame["meta_info"]["num_retractions"] == 1 for frame in victim)


def test_low_values_first_the_longest_output_first_and_no_preemption(tiny_model):
    flags = ["--enable-priority-scheduling", "--schedule-low-priority-values-first", "--disable-priority-preemption"]
    with Server(tiny_model, *ONE_SLOT, *flags, "--schedule-policy", "lof") as server, ExitStack() as clients:

        def start(rid, length, **body):
            params = ENDLESS | {"max_new_tokens": length}
            return clients.enter_context(server.stream(text="a", rid=rid, sampling_params=params, **body))

        next(first := start("first", 100_000))
        streams = {
            "unranked": start("unranked", 120_000),
            "short": start("short", 100_000, priority=7),
            "long": start("long", 110_000, priority=7),
            "low": start("low", 90_000, priority=-100),
        }
        for running, following in (("first", "low"), ("low", "long"), ("long", "short"), ("short", "unranked")):
            server.post("/abort_request", {"rid": running})
            assert next(streams[following])["output_ids"]
        assert [*first][-1]["meta_info"]["num_retractions"] == 0


def test_timeouts_end_requests_with_a_503(tiny_model, monkeypatch):
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "0.3")
    with Server(tiny_model, *ONE_SLOT, "--running-timeout", 0.3) as server:
        server.post("/pause_generation", {})
        response = server.post("/generate", {"text": "a"})
        assert (response.status_code, response.headers["retry-after"]) == (503, "1") and "waited" in response.text
        server.post("/continue_generation", {})
        with server.stream(text="a", sampling_params=ENDLESS) as frames:
            assert last_reason(frames)["status_code"] == 503


def test_a_pause_that_aborts_ends_every_request_and_makes_new_ones_wait(two_slots, start, pool):
    streams = [start(two_slots) for _ in range(3)]
    assert two_slots.http.post("/pause_generation").json()["status"] == "ok"
    assert [last_reason(frames)["type"] for frames in streams] == ["abort"] * 3
    assert [two_slots.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    pending = pool.submit(two_slots.generate, text="a", sampling_params={"regex": "red"})
    wait_until(lambda: two_slots.load()["num_waiting_reqs"] == 1)
    assert two_slots.post("/continue_generation", {"torch_empty_cache": True}).json()["status"] == "ok"
    assert (pending.result()["text"], two_slots.http.get("/ready").status_code) == ("red", 200)


@pytest.mark.parametrize(("mode", "flush_status", "retractions"), [("retract", 200, 1), ("in_place", 400, 0)])
def test_other_pauses_leave_the_answer_as_it_was(two_slots, start, mode, flush_status, retractions):
    params = ENDLESS | {"temperature": 1, "sampling_seed": 3}
    frames, doomed = start(two_slots, params), start(two_slots, rid="doomed")
    next(frames)
    two_slots.post("/pause_generation", {"mode": mode})
    generated = two_slots.metrics()("realtime_tokens_total", mode="decode")
    assert two_slots.http.post("/flush_cache").status_code == flush_status
    two_slots.post("/abort_request", {"rid": "doomed"})
    assert last_reason(doomed)["type"] == "abort"
    assert two_slots.metrics()("realtime_tokens_total", mode="decode") == generated
    so_far = two_slots.load()["num_total_tokens"]
    two_slots.post("/continue_generation", {})
    frame = next(frame for frame in frames if len(frame["output_ids"]) > so_far + 8)
    alone = two_slots.generate(text="a", sampling_params=params | {"max_new_tokens": len(frame["output_ids"])})
    assert (frame["output_ids"], frame["meta_info"]["num_retractions"]) == (alone["output_ids"], retractions)
