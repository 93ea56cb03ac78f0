"""The application in process, over a scripted engine."""

import asyncio

import pytest

from headrace.api.http.app import OPERATIONS
from headrace.core.messages import Aborted
from tests.service.scripted import settle
from tests.support.server import events

pytestmark = pytest.mark.anyio

OPEN_PATHS = {"/health", "/health_generate", "/ready", "/metrics", "/metrics/", "/", "/status/{file}"}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


@pytest.mark.parametrize(
    ("args", "clients", "operators"),
    [
        ({}, {None, "user", "admin"}, {None, "user", "admin"}),
        ({"api_key": "user"}, {"user"}, {"user"}),
        ({"admin_api_key": "admin"}, {None, "user", "admin"}, {"admin"}),
        ({"api_key": "user", "admin_api_key": "admin"}, {"user"}, {"admin"}),
    ],
)
async def test_each_key_opens_its_own_routes(connect, args, clients, operators):
    http, _ = connect(**args)
    for key in (None, "user", "admin"):
        assert (await http.get("/v1/models", headers=bearer(key))).status_code == (200 if key in clients else 401)
        abort = await http.post("/abort_request", json={}, headers=bearer(key))
        pause = await http.post("/pause_generation", json={}, headers=bearer(key))
        overview = await http.get("/requests", headers=bearer(key))
        assert abort.status_code == pause.status_code == overview.status_code == (200 if key in operators else 401)


@pytest.mark.parametrize(("key", "status"), [(None, 403), ("user", 200)])
async def test_admin_routes_need_a_key_beyond_loopback(connect, key, status):
    http, _ = connect(host="0.0.0.0", api_key=key)
    for path in ("/pause_generation", "/continue_generation"):
        assert (await http.post(path, json={}, headers=bearer(key))).status_code == status
    assert (await http.post("/abort_request", json={}, headers=bearer(key))).status_code == 200


async def test_only_probes_metrics_and_the_page_s_files_need_no_key(connect):
    http, _ = connect(api_key="sécret")
    for path in ("/unknown", "/healthy", *(path for operation in OPERATIONS for path in operation.paths)):
        response = await http.get(path.replace("{file}", "main.js"), headers={"authorization": "Bearer sécre".encode()})
        assert response.status_code == (200 if path in OPEN_PATHS else 401), path
    assert (await http.get("/get_load", headers={"authorization": "bearer sécret".encode()})).status_code == 200
    assert (await http.post("/generate")).json() == {"error": "Unauthorized"}
    assert (await http.post("/v1/completions")).json()["error"]["code"] == "invalid_api_key"


async def test_the_overview_is_on_the_port_beside_grpc(connect):
    http, _ = connect(grpc_mode=True)
    assert [(await http.get(path)).status_code for path in ("/requests", "/v1/models")] == [200, 404]


async def test_keys_stay_out_of_server_info(connect):
    http, _ = connect(api_key="first-secret", admin_api_key="second-secret")
    response = await http.get("/server_info", headers=bearer("first-secret"))
    assert response.status_code == 200 and "-secret" not in response.text


@pytest.mark.parametrize(
    ("host", "url", "origin", "status"),
    [
        ("127.0.0.1", "http://localhost:30000", "http://localhost:30000", 200),
        ("127.0.0.1", "http://localhost:30000", "http://localhost:3000", 403),
        ("127.0.0.1", "http://localhost:30000", "https://example.com", 403),
        ("127.0.0.1", "http://localhost:30000", "null", 403),
        ("127.0.0.1", "http://localhost:30000", "http://[", 403),
        ("127.0.0.1", "http://example.com:30000", "http://example.com:30000", 403),
        ("0.0.0.0", "http://example.com:30000", "http://example.com:30000", 403),
        ("0.0.0.0", "http://gpu-box:30000", "http://gpu-box:30000", 200),
        ("0.0.0.0", "http://10.0.0.7:30000", "http://10.0.0.7:30000", 200),
        ("::", "http://[fd00::7]:30000", "http://[fd00::7]:30000", 200),
    ],
)
async def test_a_keyless_server_serves_only_its_own_origin(connect, host, url, origin, status):
    http, _ = connect(url, host=host)
    assert (await http.get("/v1/models", headers={"origin": origin})).status_code == status


async def test_a_keyed_server_serves_any_page_that_has_the_key(connect):
    http, _ = connect(api_key="user")
    page = {"origin": "https://example.com"}
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert (await http.options("/generate", headers=page | preflight)).status_code == 200
    response = await http.get("/v1/models", headers=page | bearer("user"))
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


async def test_a_dead_engine_fails_the_probes_and_new_requests(connect):
    http, engine = connect()
    engine.failure = "The engine has stopped."
    for response in (
        await http.get("/health"),
        await http.get("/ready"),
        await http.post("/generate", json={"text": "a"}),
    ):
        assert response.status_code == 503 and engine.failure in response.text


async def test_a_refusal_gets_its_status_in_place_of_a_stream(connect):
    http, engine = connect()
    engine.refusal = lambda _: Aborted("The request queue is full.", 503)
    response = await http.post("/generate", json={"text": "a", "stream": True})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json() == {
        "object": "error",
        "message": "The request queue is full.",
        "type": "503",
        "param": None,
        "code": 503,
    }


async def test_a_failure_in_an_openai_stream_is_an_error_frame_that_ends_every_choice(connect):
    http, engine = connect()
    body = {"prompt": "a", "n": 2, "rid": "r", "stream": True}
    pending = asyncio.create_task(http.post("/v1/completions", json=body))
    await settle(lambda: engine.live)
    for _ in range(10):  # turns of the loop, in which the stream starts
        await asyncio.sleep(0)
    engine.emit("r_0", [2382], Aborted("The model step failed.", 500))
    chunk, error = events(await pending)
    assert (chunk["choices"][0]["text"], chunk["choices"][0]["finish_reason"]) == (" red", "abort")
    assert (error["error"]["type"], engine.live) == ("server_error", {})


async def test_a_model_name_stays_text_in_a_label(connect):
    http, _ = connect(served_model_name='a"b\nc')
    assert r'model_name="a\"b\nc"' in (await http.get("/metrics")).text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", lambda number: {"text": "a", "sampling_params": {"max_new_tokens": number}}),
        ("/v1/completions", lambda number: {"prompt": "a", "max_tokens": number}),
        ("/v1/responses", lambda number: {"input": "a", "max_output_tokens": number}),
        ("/v1/messages", lambda number: {"messages": [{"role": "user", "content": "a"}], "max_tokens": number}),
    ],
)
async def test_a_whole_number_may_have_a_point(connect, path, body):
    http, engine = connect()
    engine.refusal = lambda _: Aborted("Seen.", 503)
    statuses = [(await http.post(path, json=body(number))).status_code for number in (2.5, 2.0)]
    assert (statuses[0], [repr(request.stop.max_new_tokens) for (request,) in engine.submits]) == (400, ["2"])
