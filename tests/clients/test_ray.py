"""Ray Serve and Ray Data, on a Ray instance that stays on loopback."""

import json
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

import headrace
from tests.support.server import TIMEOUT, events, wait_until

pytestmark = pytest.mark.clients

KEY = {"authorization": "Bearer sesame"}
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(program, offline_env):
    """Gives a function that calls one of those in `ray_cluster.py`."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, because sockets go in it
        # Without this file, Ray asks the clouds' metadata addresses where it is, even with usage reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = offline_env | {
            "HOME": home,
            "PYTHONPATH": str(Path(headrace.__file__).parents[1]),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no other address
            "RAY_enable_metrics_collection": "0",
        }
        command = [program("python"), Path(__file__).with_name("ray_cluster.py"), home]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as driver:

            def order(*words):
                print(json.dumps(words), file=driver.stdin, flush=True)
                return json.loads(driver.stdout.readline())

            yield order


@pytest.fixture(scope="module")
def flags(tiny_model):
    return {"model_path": tiny_model, "device": "cpu", "threads": 1, "max_total_tokens": 4096}


@pytest.fixture(scope="module")
def expected(flags):
    with headrace.Engine(**flags) as engine:
        return {prompt: engine.generate(prompt, GREEDY) for prompt in ("One", "Two")}


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def http(port):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}/llm", timeout=TIMEOUT, trust_env=False) as client:
        yield client


def long_stream(http, tokens, headers=None):
    sampling = GREEDY | {"max_new_tokens": tokens}
    body = {"text": "One", "sampling_params": sampling, "stream": True}
    return http.stream("POST", "/generate", json=body, headers=headers)


def test_each_row_gets_a_result_or_an_error(cluster, flags, expected):
    blank = {"prompt": None, "input_ids": None, "sampling_params": None}
    rows = [
        {"prompt": "One"},
        {"prompt": ""},
        {"prompt": "Two", "sampling_params": {"max_new_tokens": 2}},
        {"prompt": "Two", "sampling_params": {"n": 2}},
        {"input_ids": [5, -3]},
        {},
        {"prompt": "Two"},
    ]
    numbered = [blank | row | {"id": index} for index, row in enumerate(rows)]
    results = sorted(cluster("batch", numbered, flags, GREEDY), key=lambda row: row["id"])
    assert [row["id"] for row in results] == list(range(len(rows)))
    one, two = (expected[prompt]["output_ids"] for prompt in ("One", "Two"))
    assert [row["output_ids"] for row in results] == [one, None, two[:2], None, None, None, two]
    assert (results[0]["text"], results[0]["finish_reason"]) == (expected["One"]["text"], "length")
    for row, cause in zip(results, [None, "is empty", None, "`n` of 1", "id -3", "exactly one", None], strict=True):
        assert row["error"] is None if cause is None else cause in row["error"]


def test_a_job_fails_if_its_engine_dies_under_the_last_row(cluster, flags):
    roomy = {"max_total_tokens": 131072, "json_model_override_args": {"max_position_embeddings": 131072}}
    endless = GREEDY | {"max_new_tokens": 100_000}
    assert "killed by signal 9" in cluster("doomed_batch", [{"prompt": "One"}], flags | roomy | {"dp_size": 2}, endless)


def test_a_worker_streams_keeps_its_key_and_ends_gracefully(cluster, flags, expected, port, http):
    cluster("deploy", port, flags | {"threads": 2, "api_key": "sesame"})
    wait_until(lambda: cluster("used_cpus") == 2)
    assert {*cluster("listening_hosts")} <= {"127.0.0.1", "::1"}
    body = {"text": "One", "sampling_params": GREEDY}
    assert http.post("/generate", json=body).status_code == 401
    assert http.post("/generate", json=body, headers=KEY).json()["text"] == expected["One"]["text"]
    assert "sesame" not in http.get("/server_info", headers=KEY).text

    assert http.post("/pause_generation", json={"mode": "in_place"}, headers=KEY).status_code == 200
    with long_stream(http, 100, KEY):
        wait_until(lambda: http.get("/v1/loads", headers=KEY).json()["loads"][0]["num_waiting_reqs"] == 1)
    wait_until(lambda: http.get("/v1/loads", headers=KEY).json()["loads"][0]["num_waiting_reqs"] == 0)
    http.post("/continue_generation", json={}, headers=KEY)

    with long_stream(http, 400, KEY) as response:
        frames = events(response)
        assert next(frames)["meta_info"]["finish_reason"] is None
        cluster("undeploy")
        assert list(frames)[-1]["meta_info"]["completion_tokens"] == 400
    wait_until(lambda: cluster("used_cpus") == 0)


def test_a_keyless_worker_has_no_admin_routes_and_is_replaced_when_its_engine_dies(cluster, flags, port, http):
    cluster("deploy", port, flags | {"threads": 2, "dp_size": 2, "deployment": {"health_check_period_s": 0.5}})
    assert http.post("/pause_generation", json={}).status_code == 403

    def started_at():
        with suppress(httpx.TransportError, ValueError):
            return http.get("/v1/loads").json()["process_start_time"]

    first = started_at()
    cluster("kill_an_engine")
    wait_until(lambda: started_at() not in (first, None))
    assert http.post("/generate", json={"text": "One", "sampling_params": GREEDY}).status_code == 200
