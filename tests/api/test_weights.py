"""The weight routes, over a scripted engine."""

import asyncio
import base64
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save
from starlette.requests import ClientDisconnect

from headrace.api.http import http_request
from headrace.core import weight_messages as calls
from headrace.core.messages import SetWeightVersionReq
from headrace.service.protocol import limits
from tests.service.scripted import IDLE, settle

pytestmark = pytest.mark.anyio

TENSOR, GROUP = "/update_weights_from_tensor", "/update_weights_from_distributed"
FILE = save({"model.norm.weight": np.arange(64, dtype=np.float32)})
ADMIN = {"authorization": "Bearer admin"}
PLACE = {"master_address": "trainer.invalid", "master_port": 9, "rank_offset": 1, "world_size": 2}
ANNOUNCED = {"names": ["w"], "dtypes": ["bfloat16"], "shapes": [[2, 3]]}


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.iterdir())


def sent(engine):
    return [replace(call, call=0) for call in engine.calls]


def kinds(engine):
    return [type(call) for call in engine.calls]


async def in_pieces(*pieces):
    """Yields the pieces of a body. An event among them is awaited, and an exception is raised."""
    for piece in pieces:
        if isinstance(piece, asyncio.Event):
            await piece.wait()
        elif isinstance(piece, Exception):
            raise piece
        else:
            yield piece


@pytest.mark.parametrize(
    ("path", "body", "call", "more"),
    [
        (
            "/update_weights_from_disk",
            {"model_path": "next", "weight_version": "2", "flush_cache": False, "abort_all_requests": True},
            calls.UpdateFromDiskReq(0, "next", "2", abort_all=True),
            {"num_paused_requests": 0},
        ),
        (
            GROUP,
            ANNOUNCED | {"group_name": "g", "load_format": "flattened_bucket"},
            calls.UpdateFromGroupReq(0, "g", [calls.AnnouncedTensor("w", "bfloat16", (2, 3))], True),
            {},
        ),
        ("/init_weights_update_group", PLACE, calls.JoinGroupReq(0, "weight_update_group", *PLACE.values()), {}),
        ("/destroy_weights_update_group", {"group_name": "g"}, calls.LeaveGroupReq(0, "g"), {}),
        ("/begin_weight_update", None, calls.BeginUpdateReq(0), {}),
        ("/end_weight_update", {"weight_version": "3"}, calls.EndUpdateReq(0, "3"), {}),
        ("/update_weight_version", {"new_version": '<"é\n'}, SetWeightVersionReq(0, '<"é\n'), {"new_version": '<"é\n'}),
    ],
)
async def test_a_call_returns_the_engines_result(connect, path, body, call, more):
    http, engine = connect()
    for success, status in ((True, 200), (False, 400)):
        engine.reply_to = lambda _, success=success: (success, "Why.")
        response = await http.post(path, json=body)
        assert (response.status_code, response.json()) == (status, {"success": success, "message": "Why.", **more})
    assert sent(engine) == [call, call]
    outsider, _ = connect(host="0.0.0.0")
    assert (await outsider.post(path, json=body)).status_code == 403


async def test_reading_and_releasing_have_bodies_of_their_own(connect):
    http, engine = connect()
    engine.reply_to = lambda _: (True, "", b"[0.5]")
    assert (await http.post("/get_weights_by_name", json={"name": "w"})).json() == [0.5]
    assert (await http.get("/release_memory_occupation")).text == "null"
    engine.reply_to = lambda _: (False, "Why.")
    response = await http.post("/resume_memory_occupation", json={"tags": ["weights"]})
    assert (response.status_code, response.json()) == (400, {"error": {"message": "Why."}})
    assert sent(engine) == [
        calls.ReadWeightReq(0, "w", 100),
        calls.ReleaseMemoryReq(0, ("kv_cache", "weights", "cuda_graph")),
        calls.ResumeMemoryReq(0, ("weights",)),
    ]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "next", "load_format": "pt"}, "load_format"),
        ("/update_weight_version", {"new_version": "v" * (limits.MAX_LABEL_CHARS + 1)}, "new_version"),
        ("/init_weights_update_group", PLACE | {"master_port": 70000}, "master_port"),
        ("/begin_weight_update", {"selector": "draft"}, "selector"),
        ("/release_memory_occupation", {"tags": ["everything"]}, "tags"),
    ],
)
async def test_a_bad_field_is_named_and_reaches_no_engine(connect, path, body, field):
    http, engine = connect()
    response = await http.post(path, json=body)
    assert response.status_code == 400 and field in response.json()["message"] and not engine.calls


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "application/json"])
@pytest.mark.parametrize("version", ["v 1é", "null", "7"])
async def test_a_safetensors_body_is_a_file_until_the_engine_answers(connect, temporary_files, content_type, version):
    http, engine = connect()
    engine.reply_to = lambda call: (Path(call.path).read_bytes() == FILE, call.weight_version)
    body = in_pieces(FILE[:3], FILE[3:9], FILE[9:])
    query = {"weight_version": version, "flush_cache": "True"}
    response = await http.post(TENSOR, content=body, params=query, headers={"content-type": content_type})
    assert response.json() == {"success": True, "message": version} and not temporary_files()


async def test_a_header_length_that_reads_as_a_brace_is_not_taken_for_json(connect):
    http, engine = connect()
    await http.post(TENSOR, content=ord("{").to_bytes(8, "little") + b"{}".ljust(ord("{")))
    assert kinds(engine) == [calls.UpdateFromFileReq]


async def test_pickles_need_an_admin_key_and_may_pass_the_usual_limit(connect, monkeypatch):
    pickle = bytes(range(256)) * 300
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", len(pickle) * 4 // 3)
    monkeypatch.setattr(http_request, "MAX_BODY_BYTES", limits.MAX_BODY_BYTES)
    body = {"serialized_named_tensors": [base64.b64encode(pickle).decode()], "load_format": "flattened_bucket"}
    for keys in ({}, {"api_key": "admin"}):
        http, engine = connect(**keys)
        response = await http.post(TENSOR, json={"serialized_named_tensors": ["AAAA"]}, headers=ADMIN)
        assert response.status_code == 403 and "--admin-api-key" in response.json()["error"]
        assert kinds(engine) == [calls.FailUpdateReq]
    http, engine = connect(admin_api_key="admin")
    assert (await http.post(TENSOR, content=b"\xef\xbb\xbf\r\n" + json.dumps(body).encode(), headers=ADMIN)).is_success
    escaped = rb'{"serialized_named_tensors": ["AA\/\u0041"], "weight_version": "2"}'
    assert (await http.post(TENSOR, content=escaped, headers=ADMIN)).is_success
    assert sent(engine) == [
        calls.UpdateFromPickleReq(0, pickle, True),
        calls.UpdateFromPickleReq(0, b"\0\x0f\xc0", False, "2"),
    ]


@pytest.mark.parametrize(
    ("path", "request_", "status", "cause"),
    [
        (TENSOR, {"content": b""}, 400, "neither"),
        (TENSOR, {"content": b"PK\3\4 a zip file"}, 400, "neither"),
        (TENSOR, {"content": b'{"serialized'}, 400, "not valid JSON"),
        (TENSOR, {"json": {"serialized_named_tensors": ["AAAA", "AAAA"]}}, 400, "1 rank"),
        (TENSOR, {"json": {"serialized_named_tensors": ["é"]}}, 400, "base64"),
        (TENSOR, {"content": FILE, "params": {"abort_all_requests": "perhaps"}}, 400, "abort_all_requests"),
        (TENSOR, {"content": FILE, "params": {"version": "7"}}, 400, "'version' is none of weight_version"),
        (TENSOR, {"content": FILE, "headers": ADMIN | {"content-length": str(1 << 40)}}, 413, "limit"),
        (GROUP, {"json": ANNOUNCED | {"dtypes": []}}, 400, "one length"),
        (GROUP, {"json": ANNOUNCED | {"shapes": [[-1]]}}, 400, "shapes"),
    ],
)
async def test_a_refused_tensor_call_fails_the_update_transaction(
    connect, temporary_files, path, request_, status, cause
):
    http, engine = connect(admin_api_key="admin")
    assert (await http.post(path, content=FILE)).status_code == 401 and not engine.calls
    response = await http.post(path, **{"headers": ADMIN} | request_)
    assert response.status_code == status and response.json()["success"] is False
    (spoil,) = engine.calls
    assert spoil.cause == response.json()["message"] and cause in spoil.cause and not temporary_files()


@pytest.mark.parametrize("fault", ["cut", "silent", "endless"])
async def test_a_broken_upload_leaves_no_file(connect, temporary_files, monkeypatch, fault):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_UPLOAD_SILENCE_SECONDS", 0.01)
    http, engine = connect()
    rest = {"cut": ClientDisconnect(), "silent": asyncio.Event(), "endless": bytes(16_000)}[fault]
    (outcome,) = await asyncio.gather(http.post(TENSOR, content=in_pieces(FILE, rest)), return_exceptions=True)
    assert getattr(outcome, "status_code", None) == {"cut": None, "silent": 408, "endless": 413}[fault]
    assert kinds(engine) == [calls.FailUpdateReq] and not temporary_files()


@pytest.mark.parametrize(
    ("path", "call"), [("/end_weight_update", calls.EndUpdateReq), ("/begin_weight_update", calls.BeginUpdateReq)]
)
async def test_tensors_that_outlast_their_transaction_fail_only_that_one(connect, temporary_files, path, call):
    http, engine = connect()
    late = asyncio.Event()
    upload = asyncio.create_task(http.post(TENSOR, content=in_pieces(FILE[:20], late, FILE[20:])))
    await settle(temporary_files)
    await http.post(path)
    late.set()
    assert (await upload).status_code == 400 and kinds(engine) == [calls.FailUpdateReq, call]


async def test_concurrent_uploads_take_turns(connect, temporary_files):
    http, engine = connect()
    rest, started = asyncio.Event(), []

    async def body():
        started.append(True)
        async for piece in in_pieces(FILE[:20], rest, FILE[20:]):
            yield piece

    uploads = [asyncio.create_task(http.post(TENSOR, content=body())) for _ in range(3 * limits.MAX_UPLOADS)]
    await settle(lambda: len(temporary_files()) >= limits.MAX_UPLOADS)
    assert len(started) == limits.MAX_UPLOADS
    rest.set()
    assert all(response.is_success for response in await asyncio.gather(*uploads))
    assert kinds(engine) == [calls.UpdateFromFileReq] * len(uploads) and not temporary_files()


async def test_large_pickles_are_read_one_at_a_time_and_small_ones_pass_them(connect):
    http, engine = connect(admin_api_key="admin")
    pickle, rest, past_the_opening = bytes(3 << 20), asyncio.Event(), []
    large = json.dumps({"serialized_named_tensors": [base64.b64encode(pickle).decode()]}).encode()

    async def body():
        yield large[:20]
        yield large[20 : 2 << 20]
        past_the_opening.append(True)
        await rest.wait()
        yield large[2 << 20 :]

    uploads = [asyncio.create_task(http.post(TENSOR, content=body(), headers=ADMIN)) for _ in range(3)]
    await settle(lambda: past_the_opening)
    assert (await http.post(TENSOR, json={"serialized_named_tensors": ["AAAA"]}, headers=ADMIN)).is_success
    assert len(past_the_opening) == 1
    rest.set()
    assert all(response.is_success for response in await asyncio.gather(*uploads))
    assert sent(engine)[1:] == [calls.UpdateFromPickleReq(0, pickle, False)] * 3


async def test_info_follows_the_updates_that_succeed(connect):
    http, engine = connect()
    engine.snapshot = replace(IDLE, weight_version="2")
    engine.reply_to = lambda call: (call.model_path == "good", "")
    for path in ("good", "bad"):
        await http.post("/update_weights_from_disk", json={"model_path": path})
    server_info = (await http.get("/server_info")).json()
    for info in ((await http.get("/model_info")).json(), server_info, *server_info["internal_states"]):
        assert (info["model_path"], info["served_model_name"], info["weight_version"]) == ("good", "scripted", "2")


@pytest.mark.parametrize(("fields", "aborted"), [({}, True), ({"abort_all_requests": False}, False)])
async def test_a_new_label_aborts_everyone_by_default(connect, fields, aborted):
    http, engine = connect()
    request = asyncio.create_task(http.post("/generate", json={"input_ids": [5]}))
    await settle(lambda: engine.live)
    await http.post("/update_weight_version", json={"new_version": "2"} | fields)
    assert bool(engine.live) != aborted
    request.cancel()
