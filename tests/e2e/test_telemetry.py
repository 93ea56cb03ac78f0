"""One server with two engine processes, both protocols, keys, traces and a JSON log. The last test kills a replica."""

import json
import os
import signal
import subprocess

import msgspec
import pytest

from headrace.service.telemetry.overview import Overview
from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, Worker, request
from tests.support.collector import Collector, attributes
from tests.support.server import freeze, serve_command, wait_until

KEY = "a-key-of-this-test"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"
SHORT = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 100_000, "ignore_eos": True}}
PLAIN = ["waiting", "chunked", "prefill_launched", "decoding"]


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tiny_model, collector):
    flags = ["--dp-size", 2, "--api-key", KEY, "--enable-trace", "--otlp-traces-endpoint", collector.address]
    flags += ["--log-requests", "--log-requests-format", "json", "--log-requests-level", 3, "--page-size", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        server = Worker(tiny_model, *flags, *LONG_CONTEXT_FLAGS, key=KEY)
    with server:
        yield server


def records(server, **fields):
    return [record for record in map(json.loads, server.log) if fields.items() <= record.items()]


def overview(server):
    return msgspec.json.decode(server.http.get("/requests").content, type=Overview)


def test_a_trace_joins_its_callers_and_has_a_span_for_each_list(server, collector):
    headers = {"traceparent": TRACEPARENT, "tracestate": "vendor=1"}
    server.http.post("/generate", json=SHORT | {"rid": "traced", "routed_dp_rank": 1}, headers=headers)
    span, children = collector.trace("traced")
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "vendor=1")
    facts = {"gen_ai.usage.input_tokens": 3, "gen_ai.usage.output_tokens": 4, "headrace.dp_rank": 1}
    assert facts.items() <= attributes(span).items() and collector.resource["service.name"] == "headrace"
    assert [child.name for child in children] == PLAIN and {child.trace_id for child in children} == {span.trace_id}
    starts = [each.start_time_unix_nano for each in (span, *children)]
    assert starts == sorted(starts) and children[-1].end_time_unix_nano <= span.end_time_unix_nano
    wait_until(lambda: records(server, message="request.finished", rid="traced", trace_id=TRACE))


def test_grpc_metadata_carries_the_context_too(server, collector):
    metadata = [("authorization", f"Bearer {KEY}"), ("traceparent", TRACEPARENT), ("other-bin", b"\xff")]
    list(server.stub.Generate(request(request_id="over-grpc"), metadata=metadata))
    span, children = collector.trace("over-grpc")
    assert (span.trace_id.hex(), span.parent_span_id.hex(), len(children)) == (TRACE, PARENT, 4)


@pytest.mark.parametrize("header", [None, "nonsense", f"00-{'0' * 32}-{PARENT}-01", f"ff-{TRACE}-{PARENT}-01", "é"])
def test_without_a_valid_traceparent_a_request_starts_its_own_trace(server, collector, header):
    server.http.post("/generate", json=SHORT, headers={"traceparent": TRACEPARENT, "tracestate": "=,="})
    headers = {"traceparent": header.encode()} if header else {}
    span, _ = collector.trace(server.http.post("/generate", json=SHORT, headers=headers).json()["meta_info"]["id"])
    assert not span.parent_span_id and span.trace_id.hex() != TRACE


def test_a_caller_that_is_not_sampled_leaves_no_span(server, collector):
    server.http.post("/generate", json=SHORT | {"rid": "unsampled"}, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    collector.trace(server.generate(**SHORT)["meta_info"]["id"])
    assert collector.find("unsampled") is None


def test_every_line_is_json_with_text_intact_and_no_key(server):
    rid, text = 'two\nlines "\x1b[2J\u2028', "Mine is\r\n\x1b[0m"
    server.generate(text=f"{text} {KEY}", rid=rid, sampling_params=SHORT["sampling_params"])
    wait_until(lambda: records(server, message="request.finished", rid=rid, output_tokens=4))
    assert records(server, message="request.received", rid=rid, prompt=f"{text} [hidden]")
    assert len(records(server, logger="headrace.runner.load", level="INFO")) >= 2  # from the engines' processes
    assert "--page-size" in records(server, level="WARNING")[0]["message"]
    log = "".join(server.log)
    assert KEY not in log and log.isascii() and "\x1b" not in log and not records(server, level="ERROR")


def test_a_failed_launch_says_why_in_json(tmp_path):
    command = serve_command(tmp_path, "--port", 0, "--log-format", "json", "--log-level", "critical")
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (record,) = map(json.loads, result.stderr.splitlines())
    assert result.returncode == 1 and record["level"] == "ERROR" and "config.json" in record["message"]


def test_the_overview_adds_up_the_replicas_and_outlives_one(server):
    def decoding():
        return next(each for each in overview(server).lists if each.name == "decoding")

    engine = int(subprocess.check_output(["pgrep", "-P", str(server.process.pid)]).split()[0])
    with server.stream(**ENDLESS, routed_dp_rank=0), server.stream(**ENDLESS, routed_dp_rank=1):
        wait_until(lambda: decoding().count == 2)
        assert [each.dp_rank for each in decoding().requests] == [0, 1]
        assert (overview(server).replicas, overview(server).kv.capacity) == (2, 2 * 131072)

        try:
            freeze(engine)
            frozen = overview(server)
        finally:
            os.kill(engine, signal.SIGKILL)
        assert "does not answer" in frozen.problem
        assert [(each.count, len(each.requests)) for each in frozen.lists if each.count] == [(2, 1)]

        wait_until(lambda: decoding().count == 1)
        dead = overview(server)
        assert "killed by signal 9" in dead.problem and dead.recent[0].status == 500
