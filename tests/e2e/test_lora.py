"""Adapters in a whole engine. Every comparison is by plain equality."""

import random
import shutil

import pytest

import headrace
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_llama
from tests.support.server import Server, wait_until

rng = random.Random(0)
PROMPT = rng.choices(range(300), k=37)
SAMPLING = {"temperature": 0.8, "sampling_seed": 1, "max_new_tokens": 48, "ignore_eos": True}
ADAPTER_NAMES = ["a", None, "b"]
SMALL = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96}  # widths that can be quantised


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("base"), **SMALL)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "a": write_adapter(folder / "a", base, rank=16),
        "b": write_adapter(folder / "b", base, ["k_proj", "up_proj"], rank=3, seed=1),
    }


@pytest.fixture(scope="module")
def launch(base, adapters):
    paths = [f"{name}={path}" for name, path in adapters.items()]
    flags = {"model_path": base, "lora_paths": paths, "skip_tokenizer_init": True, "max_total_tokens": 4096}
    return lambda **others: headrace.Engine(**flags | others)


def ask(engine, names):
    return engine.generate(
        input_ids=[PROMPT] * len(names), lora_path=names, sampling_params=SAMPLING, return_logprob=True
    )


def answers(replies):
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def each(replies, field):
    return [reply["meta_info"][field] for reply in replies]


def one_by_one(engine):
    return [answers(ask(engine, [name]))[0] for name in ADAPTER_NAMES]


@pytest.fixture(scope="module")
def alone(launch):
    with launch(disable_radix_cache=True, threads=1) as engine:
        found = one_by_one(engine)
    assert found[0] != found[1] != found[2] != found[0]
    return found


def test_without_an_adapter_the_answer_is_that_of_a_server_with_none(launch, alone):
    with launch(lora_paths=[]) as engine:
        assert answers(ask(engine, [None])) == [alone[1]]


def test_mixed_in_a_batch_and_then_cached(launch, alone):
    with launch(threads=2) as engine:
        cold, cached = ask(engine, ADAPTER_NAMES), ask(engine, ADAPTER_NAMES * 7)
    assert (each(cold, "cached_tokens"), each(cached, "cached_tokens")) == ([0] * 3, [32] * 21)
    assert answers(cold + cached) == alone * 8


def test_chunked_and_retracted(launch, alone):
    with launch(chunked_prefill_size=7, max_total_tokens=160, threads=3) as engine:
        replies = ask(engine, ADAPTER_NAMES * 2)
    assert any(each(replies, "num_retractions"))
    assert answers(replies) == alone * 2


def test_with_speculation(launch):
    request = {"input_ids": [PROMPT] * 3, "lora_path": ADAPTER_NAMES, "return_logprob": True}
    repetitive = SAMPLING | {"logit_bias": {"7": 9.0}}
    with launch() as plain, launch(speculative_algorithm="NGRAM") as engine:
        expected, found = (one.generate(**request, sampling_params=repetitive) for one in (plain, engine))
    assert max(each(found, "spec_accept_length")) > 1
    assert answers(found) == answers(expected)


def test_a_name_that_is_loaded_again_from_the_same_folder_reuses_nothing(launch, adapters, alone, tmp_path):
    with launch(lora_paths=[], max_loaded_loras=1) as engine:
        for name in "a", "b":
            shutil.copytree(adapters[name], tmp_path, dirs_exist_ok=True)
            assert engine.load_lora_adapter("tuned", tmp_path).success
            replies = ask(engine, ["tuned"])
            assert (answers(replies), each(replies, "cached_tokens")) == ([alone[ADAPTER_NAMES.index(name)]], [0])
            assert engine.unload_lora_adapter("tuned").success


def test_an_adapter_in_use_is_unloaded_when_its_requests_end(base, adapters, alone, pool):
    with Server(base, "--skip-tokenizer-init", "--lora-paths", f"a={adapters['a']}") as server:
        server.post("/pause_generation", {"mode": "in_place"})
        body = {"input_ids": PROMPT, "lora_path": "a", "sampling_params": SAMPLING, "return_logprob": True}
        answer = pool.submit(server.generate, **body)
        wait_until(lambda: server.load()["num_waiting_reqs"])
        unloading = pool.submit(server.post, "/unload_lora_adapter", {"lora_name": "a"})
        wait_until(lambda: len(server.http.get("/v1/models").json()["data"]) == 1)
        assert server.post("/generate", body).status_code == 400
        # If the first one's slot were free already, this would take it.
        assert server.post("/load_lora_adapter", {"lora_name": "b", "lora_path": adapters["b"]}).is_success
        assert not unloading.done()
        server.post("/continue_generation", {})
        assert list(map(tuple, *answers([answer.result()]))) == list(map(tuple, alone[0]))
        assert list(unloading.result().json()["loaded_adapters"]) == ["b"]
        server.assert_healthy()


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_adapters_outlast_an_update_and_a_release(launch, adapters, quantization, tmp_path):
    other = write_tiny_llama(tmp_path, **SMALL, seed=1)
    with launch(model_path=other, quantization=quantization) as engine:
        expected = one_by_one(engine)
    assert expected[0] != expected[1] != expected[2]
    with launch(quantization=quantization) as engine:
        ask(engine, ADAPTER_NAMES)
        assert engine.update_weights_from_disk(other)[0]
        assert answers(ask(engine, ADAPTER_NAMES)) == expected
        engine.release_memory_occupation()
        assert engine.unload_lora_adapter("b").success
        assert engine.load_lora_adapter("b", adapters["b"]).success
        engine.resume_memory_occupation()
        assert answers(ask(engine, ADAPTER_NAMES)) == expected
