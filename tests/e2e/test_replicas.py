"""One server with `--dp-size 2`. The last test kills a replica."""

import gzip
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

import headrace
from tests.api.grpc.worker import LONG_CONTEXT_FLAGS, Worker, ends_with
from tests.support.adapters import write_adapter
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.gateway import free_ports
from tests.support.server import wait_until

CONFIG = TINY_LLAMA | {"vocab_size": 320}
SHORT = {"max_new_tokens": 6, "sampling_seed": 1, "ignore_eos": True}
ENDLESS = {"input_ids": [5], "sampling_params": {"max_new_tokens": 100_000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [str(write_checkpoint(tmp_path_factory.mktemp("dp"), CONFIG, random_weights(CONFIG, s))) for s in (0, 1)]


@pytest.fixture(scope="module")
def server(checkpoints):
    with Worker(checkpoints[0], "--dp-size", 2, "--skip-tokenizer-init", *LONG_CONTEXT_FLAGS) as server:
        yield server


def agreed(server, **fields):
    """The version and the answer, which must be the same on both replicas."""
    body = {"input_ids": list(range(40)), "sampling_params": SHORT, "return_logprob": True} | fields
    facts = [server.generate(**body, routed_dp_rank=rank)["meta_info"] for rank in (0, 1)]
    first, second = ((each["weight_version"], each["output_token_logprobs"]) for each in facts)
    assert [each["dp_rank"] for each in facts] == [0, 1] and first == second
    return first


def loads(server, key):
    return [load[key] for load in server.http.get("/v1/loads").json()["loads"]]


def test_every_protocol_can_name_a_rank(server):
    overruled = {"prompt": [5], "routed_dp_rank": 0}
    asks = [
        lambda: server.post("/v1/completions", {"prompt": [5], "routed_dp_rank": 1}),
        lambda: server.post("/v1/completions", {"prompt": [5], "data_parallel_rank": 1}),
        lambda: server.http.post("/v1/completions", json=overruled, headers={"X-Data-Parallel-Rank": "1"}),
        lambda: server.post("/v1/score", {"query": [5], "items": [6], "label_token_ids": [7], "routed_dp_rank": 1}),
        lambda: server.complete(data_parallel_rank=1),
    ]
    for count, ask in enumerate(asks, 1):
        ask()
        assert loads(server, "total_received_reqs") == [0, count]
    assert "from 0 to 1" in server.post("/generate", {"input_ids": [5], "routed_dp_rank": 2}).text
    assert (
        server.http.post("/generate", json={"input_ids": [5]}, headers={"X-Data-Parallel-Rank": "x"}).status_code == 400
    )


def test_reports_have_an_entry_for_each_rank(server):
    with server.stream(**ENDLESS, routed_dp_rank=1) as frames:
        next(frames)
        metric = server.metrics()
        assert (
            [metric("num_running_reqs", dp_rank=rank) for rank in "01"] == loads(server, "num_running_reqs") == [0, 1]
        )
        assert [load.num_running_reqs for load in server.stub.GetLoads(pb.GetLoadsRequest()).loads] == [0, 1]
        assert [load.dp_rank for load in server.stub.GetLoads(pb.GetLoadsRequest(dp_rank=0)).loads] == [0]
        assert [entry["num_reqs"] for entry in server.http.get("/get_load").json()] == [0, 1]
    wait_until(lambda: loads(server, "num_running_reqs") == [0, 0])
    info = server.http.get("/server_info").json()
    assert (info["dp_size"], len(info["internal_states"])) == (2, 2)
    with ends_with(StatusCode.UNIMPLEMENTED, "--dp-size"):
        next(server.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest()))


def test_updates_and_adapters_reach_both(server, checkpoints, tmp_path):
    _, old = agreed(server)
    assert server.post("/update_weights_from_disk", {"model_path": checkpoints[1], "weight_version": "v1"}).is_success
    version, new = agreed(server)
    assert version == "v1" and new != old
    assert server.post("/update_weights_from_disk", {"model_path": str(tmp_path)}).status_code == 400
    server.post("/begin_weight_update", {})
    server.http.post("/update_weights_from_tensor", content=Path(checkpoints[0], "model.safetensors").read_bytes())
    assert server.post("/end_weight_update", {"weight_version": "v2"}).is_success
    assert agreed(server) == ("v2", old)
    first, second = server.post("/get_weights_by_name", {"name": "model.norm.weight", "truncate_size": 3}).json()
    assert first == second and len(first) == 3
    adapter = write_adapter(tmp_path / "adapter", Path(checkpoints[0]), rank=4)
    assert server.post("/load_lora_adapter", {"lora_name": "a", "lora_path": str(adapter)}).is_success
    assert agreed(server, lora_path="a")[1] != old


def test_memory_is_released_on_both_or_on_neither(server):
    before = agreed(server)
    with server.stream(**ENDLESS, routed_dp_rank=1, rid="busy") as frames:
        next(frames)
        assert "Replica 1: requests are running" in server.post("/release_memory_occupation", {}).text
        assert agreed(server) == before
        server.post("/abort_request", {"rid": "busy"})
    assert server.http.post("/flush_cache?timeout=60").is_success
    assert server.post("/release_memory_occupation", {}).is_success
    assert server.http.get("/ready").status_code == 503
    assert server.post("/resume_memory_occupation", {}).is_success
    assert agreed(server) == before


def test_a_profile_shows_each_replica_as_a_process(server, tmp_path):
    server.post("/start_profile", {"output_dir": str(tmp_path)})
    agreed(server)
    server.post("/stop_profile", {})
    (trace,) = tmp_path.iterdir()
    assert {event["pid"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]} == {0, 1}
    server.assert_healthy()


def test_a_decode_worker_finds_the_prefill_replica_by_room_or_by_name(server, checkpoints):
    (port,) = free_ports(1)
    role = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port}
    flags = {"model_path": checkpoints[0], "skip_tokenizer_init": True, "max_total_tokens": 4096, "api_key": "sesame"}
    body = {"input_ids": [list(range(40))] * 2, "sampling_params": SHORT, "return_logprob": True}
    server.post("/update_weights_from_disk", {"model_path": checkpoints[0]})
    _, expected = agreed(server)
    with (
        headrace.Engine(**flags, **role, dp_size=2) as prefill,
        headrace.Engine(**flags, disaggregation_mode="decode", threads=1) as decode,
        ThreadPoolExecutor(1) as pool,
    ):
        for room, rank, ranks in [(1, None, [1, 0]), (4, 1, [1, 1])]:
            paired = body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
            computed = pool.submit(prefill.generate, **paired, routed_dp_rank=rank)
            for reply in decode.generate(**paired, disagg_prefill_dp_rank=rank):
                assert list(map(list, reply["meta_info"]["output_token_logprobs"])) == expected
            assert [reply["meta_info"]["dp_rank"] for reply in computed.result()] == ranks

        paired["bootstrap_room"] = 10
        orphan = pool.submit(decode.generate, **paired)
        with pytest.raises(headrace.InvalidRequestError):
            prefill.generate(**paired, lora_path="absent")
        assert "'absent', which is not loaded" in str(orphan.exception())


def test_a_dead_replica_fails_health_and_its_own_requests(server):
    children = subprocess.check_output(["pgrep", "-P", str(server.process.pid)]).split()
    with server.stream(**ENDLESS, routed_dp_rank=0) as first, server.stream(**ENDLESS, routed_dp_rank=1) as second:
        os.kill(int(children[0]), signal.SIGKILL)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        refusal = server.post("/generate", {"input_ids": [5]})
        assert refusal.status_code == 503 and "killed by signal 9" in refusal.text
        server.post("/abort_request", {"abort_all": True})
        statuses = [list(frames)[-1]["meta_info"]["finish_reason"]["status_code"] for frames in (first, second)]
    assert statuses == ([500, None] if "Replica 0" in refusal.text else [None, 500])
