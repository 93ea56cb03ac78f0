"""Multi-node launches and how they end. Each node is a process on loopback."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import headrace
from headrace.cli.main import main
from headrace.core.errors import LaunchError
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.distributed.shard_layout import split_model
from tests.runner.distributed.processes import ENDLESS, descendants, is_alive, rank_process
from tests.runner.distributed.rig import PROMPT, free_address, node_args
from tests.support.server import TIMEOUT, Server, serve_command, wait_until

FLAGS = ["--skip-tokenizer-init", "--max-total-tokens", 131072, "--threads", 1]


@contextmanager
def two_nodes(model, ranks, *flags):
    flags = [*FLAGS, "--tp-size", ranks, "--nnodes", 2, "--dist-init-addr", free_address(), *flags]
    with subprocess.Popen(serve_command(model, *flags, "--node-rank", 1), stderr=subprocess.PIPE, text=True) as other:
        try:
            with Server(model, *flags) as server:
                yield server, other
        finally:
            other.kill()


def greedy_logprobs(server, **fields):
    sampling = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    reply = server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields)
    return [scored[:2] for scored in reply["meta_info"]["output_token_logprobs"]]


def test_two_nodes_serve_with_a_draft_model_and_drain_together(folders):
    draft = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", folders[0]]
    with two_nodes(folders[0], 2, *draft) as (server, other):
        with headrace.Engine(model_path=str(folders[0]), skip_tokenizer_init=True, threads=1) as single:
            np.testing.assert_allclose(greedy_logprobs(server), greedy_logprobs(single), rtol=0, atol=5e-3)
        with server.stream(input_ids=PROMPT, sampling_params={"max_new_tokens": 300, "ignore_eos": True}) as frames:
            next(frames)
            other.terminate()
            server.process.terminate()
            assert list(frames)[-1]["meta_info"]["completion_tokens"] == 300
        assert (server.wait(), other.wait(TIMEOUT)) == (0, 0)


@pytest.mark.soak
def test_disaggregation_works_between_tensor_parallel_servers(folders):
    with Server(folders[0], *FLAGS, "--tp-size", 2) as mixed:
        unsplit = greedy_logprobs(mixed)
    port = int(free_address().rpartition(":")[2])
    flags = [*FLAGS, "--tp-size", 2, "--chunked-prefill-size", 16, "--disaggregation-mode"]
    with (
        Server(folders[0], *flags, "prefill", "--disaggregation-bootstrap-port", port) as prefill,
        Server(folders[0], *flags, "decode", "--dp-size", 2) as decode,
        ThreadPoolExecutor(1) as pool,
    ):
        for replica in 0, 1:
            room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": replica + 1}
            prefilled = pool.submit(greedy_logprobs, prefill, **room)
            assert greedy_logprobs(decode, routed_dp_rank=replica, **room) == unsplit
            prefilled.result()
        processes = descendants(decode.process.pid)
        assert len(processes) == 4
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.soak
@pytest.mark.parametrize(("victim", "how"), [(3, signal.SIGSTOP), (0, signal.SIGSTOP), (0, signal.SIGKILL)])
def test_whichever_rank_dies_or_freezes_all_end(folders, victim, how):
    with two_nodes(folders[0], 4) as (server, other):
        processes = descendants(server.process.pid) | descendants(other.pid)
        assert len(processes) == 3
        with server.stream(**ENDLESS) as frames:
            next(frames)
            os.kill(rank_process(other.pid if victim else server.process.pid, victim), how)
            assert ("rank 3 was silent" if victim else "signal 9") in str(list(frames)[-1])
        assert server.http.get("/health").status_code >= 500
        assert other.wait(TIMEOUT) == 1
        wait_until(lambda: not any(map(is_alive, processes)))
        assert "rank" in other.stderr.read()


@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.soak), True])
def test_no_rank_outlives_a_server_that_ends_while_it_loads(folders, frozen):
    with subprocess.Popen(serve_command(folders[0], *FLAGS, "--port", 0, "--tp-size", 2)) as server:
        try:
            wait_until(lambda: any("follower" in command for command in descendants(server.pid).values()))
            processes = descendants(server.pid)
            if frozen:
                os.kill(rank_process(server.pid, 1), signal.SIGSTOP)
                server.send_signal(signal.SIGINT)
                server.wait(TIMEOUT)
        finally:
            server.kill()
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tp_size": 7}, "--tp-size 7 is more than the model's 6 attention heads"),
        ({"nnodes": 2}, "--tp-size 1 must be a multiple of --nnodes 2"),
        ({"tp_size": 2, "nnodes": 2}, "--nnodes 2 needs --dist-init-addr"),
        ({"tp_size": 2, "nnodes": 2, "node_rank": 1}, "start that machine with `headrace serve`"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(folders, flags, cause):
    with pytest.raises(LaunchError, match=cause):
        headrace.Engine(model_path=str(folders[0]), skip_tokenizer_init=True, **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--node-rank", "2", "--dist-init-addr", "127.0.0.1:1"], "--node-rank 2 must be below --nnodes 2"),
        (["--node-rank", "1", "--dist-init-addr", "127.0.0.1"], "must be HOST:PORT"),
        (["--node-rank", "1", "--dist-init-addr", "0.0.0.0:1"], "as the others reach it"),
    ],
)
def test_a_follower_node_with_bad_flags_is_refused(folders, capsys, flags, cause):
    assert main(["serve", "--model-path", str(folders[0]), "--tp-size", "2", "--nnodes", "2", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_taken_rendezvous_address_is_named(folders):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(LaunchError, match="cannot listen"):
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        headrace.Engine(model_path=str(folders[0]), tp_size=2, nnodes=2, dist_init_addr=address)


@pytest.mark.parametrize("ranks", range(1, 7))
def test_the_shards_cover_the_model_once(folders, ranks):
    architecture = open_checkpoint(node_args(folders[0], 1)).config.architecture
    shards = split_model(architecture, ranks)
    assert [head for shard in shards for head in shard.query_heads(shard.full_model.heads)] == list(range(6))
    assert [unit for shard in shards for unit in shard.inner] == list(range(160))
    for shard in shards:
        assert shard.inner and set(shard.kv_heads(shard.full_model.heads)) == {
            head // 2 for head in shard.query_heads(shard.full_model.heads)
        }
