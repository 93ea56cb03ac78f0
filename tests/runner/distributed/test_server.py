"""One real server with two ranks. The last test kills it."""

import base64
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file

import headrace
from tests.runner.distributed.processes import ENDLESS, descendants, is_alive, rank_process
from tests.runner.distributed.rig import CONFIG, PROMPT
from tests.support.adapters import write_adapter
from tests.support.checkpoints import random_weights, write_checkpoint, write_tiny_llama
from tests.support.server import Server, wait_until
from tests.support.trainer import LOOPBACK, Trainer

REAL_VOCAB_CONFIG = CONFIG | {"vocab_size": 49152}
KEY = "admin"
# top_k is small because, among 49,152 tokens of similar probability, rounding would change the sampled token.
SEEDED = {"max_new_tokens": 12, "sampling_seed": 1, "top_k": 4, "frequency_penalty": 0.3, "ignore_eos": True}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("old"), **REAL_VOCAB_CONFIG)


@pytest.fixture(scope="module")
def server(old):
    flags = ["--tp-size", 2, "--admin-api-key", KEY, "--max-total-tokens", 131072, "--chunked-prefill-size", 32]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        with Server(old, *flags, "--speculative-algorithm", "NGRAM", key=KEY) as server:
            yield server


@pytest.fixture(scope="module")
def first(server):
    """The answer when the server is fresh."""
    return answer(server)


@pytest.fixture(scope="module")
def single(old):
    with headrace.Engine(model_path=str(old), threads=1, max_total_tokens=1024) as engine:
        yield engine


def answer(server, sampling=SEEDED, **fields):
    reply = server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields)
    return [tuple(scored[:2]) for scored in reply["meta_info"]["output_token_logprobs"]]


def post(server, route, **body):
    response = server.post(route, body)
    assert response.status_code == 200, response.text


def assert_alike(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-3)


def test_sampling_and_grammars_match_one_rank(server, single, first):
    assert_alike(first, answer(single))
    grammar = {"temperature": 0, "max_new_tokens": 40, "regex": "((red|green) mill ){4}"}
    assert_alike(answer(server, grammar), answer(single, grammar))


def test_the_same_answer_in_a_batch_that_speculates(server, first):
    prompts = [PROMPT[:length] * times for length, times in [(3, 9), (40, 3), (1, 1), (17, 2)]] + [PROMPT] * 3
    repeating = {"max_new_tokens": 60, "temperature": 0, "logit_bias": {"3": 100}}
    post(server, "/flush_cache")
    replies = server.generate(input_ids=prompts, sampling_params=[repeating] * 4 + [SEEDED] * 3, return_logprob=True)
    for reply in replies[4:]:
        assert [tuple(scored[:2]) for scored in reply["meta_info"]["output_token_logprobs"]] == first
    assert replies[0]["meta_info"]["spec_verify_ct"] < 59


def test_an_adapter(server, single, old, first, tmp_path):
    path = write_adapter(tmp_path, old)
    post(server, "/load_lora_adapter", lora_name="a", lora_path=path)
    single.load_lora_adapter("a", path)
    assert_alike(answer(server, lora_path="a"), answer(single, lora_path="a"))
    assert answer(server, lora_path="a") != first == answer(server)


def test_updates_reach_every_rank_under_a_stream(server, single, old, first, tmp_path):
    new = write_checkpoint(tmp_path, REAL_VOCAB_CONFIG, random_weights(REAL_VOCAB_CONFIG, 1))
    with server.stream(**ENDLESS) as frames:
        next(frames)
        post(server, "/update_weights_from_disk", model_path=str(new))
        assert single.update_weights_from_disk(str(new))[0]
        assert_alike(answer(server), answer(single))
        payload = base64.b64encode(pickle.dumps(list(load_file(old / "model.safetensors").items()))).decode()
        post(server, "/update_weights_from_tensor", serialized_named_tensors=[payload] * 2)
        assert answer(server) == first


def test_an_update_that_one_rank_refuses_changes_none(server, first, tmp_path):
    weights = {name: values.astype(np.float32) for name, values in random_weights(REAL_VOCAB_CONFIG, 1).items()}
    weights["model.layers.1.mlp.up_proj.weight"][-1, 0] = 1e9
    reply = server.post(
        "/update_weights_from_disk", {"model_path": str(write_checkpoint(tmp_path, REAL_VOCAB_CONFIG, weights))}
    )
    assert "rank 1: model.layers.1.mlp.up_proj.weight holds values too large" in reply.json()["message"]
    post(server, "/flush_cache")
    assert answer(server) == first


@pytest.mark.soak
def test_a_trainer_counts_both_ranks_in_its_group(server, first):
    trainer, name = Trainer(3), "model.layers.0.mlp.down_proj.weight"
    group = {"master_address": "127.0.0.1", "master_port": trainer.port, "rank_offset": 1, "group_name": trainer.name}
    assert "room for 2 ranks" in server.post("/init_weights_update_group", group | {"world_size": 2}).json()["message"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trainer.join)
        post(server, "/init_weights_update_group", world_size=3, **group)
        for seed in 1, 0:
            values = random_weights(REAL_VOCAB_CONFIG, seed)[name]
            pool.submit(trainer.broadcast, values)
            announced = {"names": [name], "dtypes": ["float16"], "shapes": [values.shape]}
            post(server, "/update_weights_from_distributed", group_name=trainer.name, **announced)
            assert (answer(server) == first) == (seed == 0)
    post(server, "/destroy_weights_update_group", group_name=trainer.name)


def test_memory_is_released_and_resumed(server, first):
    post(server, "/release_memory_occupation")
    post(server, "/resume_memory_occupation")
    assert answer(server) == first
    server.assert_healthy()


def test_a_killed_rank_fails_health_and_every_request(server):
    processes = descendants(server.process.pid)
    with server.stream(**ENDLESS) as frames:
        next(frames)
        os.kill(rank_process(server.process.pid, 1), signal.SIGKILL)
        assert "rank 1" in str(list(frames)[-1])
    assert server.http.get("/health").status_code >= 500
    refused = server.post("/generate", ENDLESS)
    assert refused.status_code >= 500 and "rank 1" in refused.text
    wait_until(lambda: not any(map(is_alive, processes)))
