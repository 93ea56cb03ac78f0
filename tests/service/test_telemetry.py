"""The overview, the request log and traces, over a scripted engine."""

import asyncio
import json
import socket
import sys
import threading

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from headrace import LaunchError
from headrace.config.logging_setup import formatter
from headrace.core.messages import Aborted, AbortReq, ReachedLength
from headrace.service.protocol.call import Call, Prompt
from headrace.service.telemetry import recorder
from headrace.service.telemetry.request_log import RequestLog
from tests.service.scripted import LONG_TEXT, scripted_service, settle
from tests.support.collector import Collector

pytestmark = pytest.mark.anyio


def call(source=(5, 6), **options):
    return Call(prompts=[Prompt(source=source if isinstance(source, str) else list(source), sampling={})], **options)


async def serve(service, engine, rid="r", reason=None, **options):
    generation = await service.submit(call(rid=rid, **options))
    engine.emit(rid, [9], reason or ReachedLength(1))
    await generation.until(lambda: generation.finished)


def logged(folder):
    (file,) = folder.iterdir()
    return file.read_text(encoding="utf-8").splitlines()


async def test_a_call_that_is_being_tokenized_is_preparing(tiny_model, slow_tokenizer):
    entered, release = slow_tokenizer
    service, _ = scripted_service(tiny_model)
    submitting = asyncio.create_task(service.submit(call(LONG_TEXT, rid="slow")))
    await settle(entered.is_set)
    preparing = (await service.overview_builder.build()).preparing
    assert (preparing.count, [each.rid for each in preparing.requests]) == (1, ["slow"])
    assert not (await service.overview_builder.build("other")).preparing.requests
    release.set()
    await submitting
    assert (await service.overview_builder.build()).preparing.count == 0


async def test_only_the_latest_requests_are_remembered(tiny_model, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_RECENT", 2)
    service, engine = scripted_service(
        tiny_model, enable_priority_scheduling=True, schedule_low_priority_values_first=True
    )
    for rid, priority in [("a", 1), ("b", -4), ("c", None)]:
        await serve(service, engine, rid, priority=priority)
    assert [(each.rid, each.priority) for each in (await service.overview_builder.build()).recent] == [
        ("c", None),
        ("b", -4),
    ]


@pytest.mark.parametrize(
    ("reason", "shown"),
    [
        (Aborted("The request queue is full.", 503), "The request queue is full."),
        (Aborted("Compiling the grammar failed: private", 500), "Compiling the grammar failed"),
        (Aborted("`regex` has a fault near private", 400), None),
    ],
)
async def test_a_cause_is_shown_only_as_far_as_it_cannot_quote_the_request(tiny_model, reason, shown):
    service, engine = scripted_service(tiny_model)
    await serve(service, engine, reason=reason)
    assert (await service.overview_builder.build()).recent[0].message == shown


async def test_a_client_that_left_is_distinguished_from_an_abort(tiny_model):
    service, _ = scripted_service(tiny_model)
    (await service.submit(call(rid="left"))).close()
    with await service.submit(call(rid="aborted")) as generation:
        service.abort(AbortReq("aborted"))
        await generation.result()
    causes = {each.rid: each.message for each in (await service.overview_builder.build()).recent}
    assert causes["left"].startswith("The client left") and causes["aborted"] == "The request was aborted."


async def test_the_servers_own_failure_is_logged_with_its_id_without_log_requests(tiny_model, caplog):
    service, engine = scripted_service(tiny_model)
    await serve(service, engine, "busy", Aborted("The request queue is full.", 503))
    await serve(service, engine, "broken", Aborted("The model step failed: private", 500))
    (record,) = (json.loads(formatter("json").format(each)) for each in caplog.records)
    assert (record["message"], record["rid"], record["error"]) == ("request.failed", "broken", "The model step failed")


@pytest.mark.parametrize(("level", "characters"), [(0, None), (1, None), (2, 2053), (3, len(LONG_TEXT))])
async def test_each_level_of_the_request_log_adds_to_the_last(tiny_model, tmp_path, level, characters):
    flags = {"log_requests_level": level, "log_requests_target": (str(tmp_path),), "log_format": "json"}
    service, engine = scripted_service(tiny_model, log_requests=True, **flags)
    await serve(service, engine, source=LONG_TEXT)
    service.close()
    received, finished = map(json.loads, logged(tmp_path))
    assert (received["message"], finished["message"], finished["rid"]) == ("request.received", "request.finished", "r")
    assert ("sampling_params" in received, "output" in finished) == (level >= 1, level >= 2)
    assert (len(received["prompt"]) if "prompt" in received else None) == characters


async def test_a_text_record_is_one_printable_line(tiny_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    targets = (str(tmp_path / "file"), str(tmp_path / "logs"))
    service, engine = scripted_service(tiny_model, log_requests=True, log_requests_level=3, log_requests_target=targets)
    await serve(service, engine, "a\n00:00:00 ERROR %s \x1b[2J", source="é\r\n\u2028")
    service.close()
    received, finished = logged(tmp_path / "logs")
    assert received.isprintable() and finished.isprintable()
    assert r"rid='a\n00:00:00 ERROR %s \x1b[2J'" in finished and r"prompt='é\r\n\u2028'" in received
    assert "Ignoring --log-requests-target" in caplog.text


async def test_a_log_that_blocks_loses_records_and_no_request(tiny_model, monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(recorder, "_MAX_UNWRITTEN", 2)
    monkeypatch.setattr(RequestLog, "_write", lambda *_: release.wait())
    service, engine = scripted_service(tiny_model, log_requests=True)
    for rid in "abcde":
        await serve(service, engine, rid)
    release.set()
    await settle(lambda: "fell behind" in caplog.text)
    service.close()


async def test_closing_sends_the_last_spans_over_http(tiny_model, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "renamed")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1000000")
    with Collector() as collector:
        service, engine = scripted_service(tiny_model, enable_trace=True, otlp_traces_endpoint=collector.url)
        await serve(service, engine, reason=Aborted("The request ran for more than 1 s.", 503))
        service.close()
        status = collector.trace("r")[0].status
    assert (status.code, status.message) == (Status.STATUS_CODE_ERROR, "The request ran for more than 1 s.")
    assert collector.resource["service.name"] == "renamed"


@pytest.fixture(scope="session")  # an export outlasts its test
def unresponsive_address():
    """The address of a socket that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


async def test_a_dead_collector_holds_up_no_request_and_no_exit(tiny_model, monkeypatch, unresponsive_address):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "3")
    service, engine = scripted_service(tiny_model, enable_trace=True, otlp_traces_endpoint=unresponsive_address)
    for rid in map(str, range(200)):
        await serve(service, engine, rid)
    assert (await service.overview_builder.build()).counters.finished_requests == 200
    service.close()


async def test_traces_without_the_extra_stop_the_launch(tiny_model, monkeypatch, unresponsive_address):
    monkeypatch.delitem(sys.modules, "headrace.service.telemetry.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(LaunchError, match=r"--enable-trace needs OpenTelemetry.*`otel` extra"):
        scripted_service(tiny_model, enable_trace=True, otlp_traces_endpoint=unresponsive_address)
