import gzip
import json
from pathlib import Path

import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common

from tests.api.grpc.worker import endless, ends_with
from tests.support.server import wait_until


def steps(path):
    return [event["name"] for event in json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]]


def test_a_flush_empties_the_cache_unless_requests_are_live(worker):
    prompt = list(range(100, 150))
    worker.complete(prompt)
    call = worker.stub.Generate(endless(stream=True))
    next(call)
    assert not worker.stub.FlushCache(common.FlushCacheRequest()).success
    assert worker.complete(prompt).cached_tokens == 48
    patient = worker.stub.FlushCache.future(common.FlushCacheRequest(timeout_s=100))
    call.cancel()
    assert patient.result().success and worker.complete(prompt).cached_tokens == 0
    with ends_with(StatusCode.INVALID_ARGUMENT, "`timeout_s`"):
        worker.stub.FlushCache(common.FlushCacheRequest(timeout_s=float("nan")))


def test_a_profile_runs_until_it_is_stopped(worker, tmp_path):
    start = common.StartProfileRequest(output_dir=str(tmp_path / "new"), activities=["CPU", "GPU"], with_stack=False)
    started = worker.stub.StartProfile(start)
    assert started.success and not worker.stub.StartProfile(start).success
    worker.complete()
    assert worker.stub.StopProfile(common.StopProfileRequest()) == started
    assert steps(started.message) == ["prefill", "decode", "decode", "decode"]
    assert list((tmp_path / "new").iterdir()) == [Path(started.message)]
    assert not worker.stub.StopProfile(common.StopProfileRequest()).success


def test_a_profile_over_http_ends_by_itself_after_its_steps(worker, tmp_path):
    options = {"output_dir": str(tmp_path), "start_step": 1, "num_steps": 2, "profile_prefix": "mine"}
    assert worker.post("/start_profile", options).status_code == 200
    assert worker.http.post("/start_profile").status_code == 409
    worker.complete()
    wait_until(lambda: any(tmp_path.glob("*.gz")))
    (path,) = tmp_path.glob("mine-*.trace.json.gz")
    assert steps(path) == ["decode", "decode"]
    assert str(path) in worker.http.post("/stop_profile").text
    assert worker.http.post("/stop_profile").status_code == 409


@pytest.mark.parametrize(
    "option",
    [
        {"with_stack": True},
        {"record_shapes": True},
        {"profile_by_stage": True},
        {"activities": ["CPU", "MEM"]},
        {"num_steps": 0},
        {"start_step": -1},
        {"output_dir": f"{__file__}/below-a-file"},
        {"output_dir": "nul\0"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_profile_option_that_cannot_be_honoured_is_named(worker, option):
    (name,) = option
    with ends_with(StatusCode.INVALID_ARGUMENT, f"`{name}"):
        worker.stub.StartProfile(common.StartProfileRequest(**option))
    response = worker.post("/start_profile", option)
    assert response.status_code == 400 and f"`{name}" in response.text


def test_a_profiles_name_cannot_leave_its_folder(worker):
    assert worker.post("/start_profile", {"profile_prefix": "../up"}).status_code == 400
