"""Real engines on tiny checkpoints, started one after another over one HiCache folder."""

import resource
import shutil

import numpy as np
import pytest

from headrace import Engine
from headrace.backends.cpu import CpuBackend, instruction_sets
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.runner.load import load_model
from tests.support.adapters import write_adapter
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint

CONFIG = TINY_LLAMA | {"vocab_size": 256, "intermediate_size": 64}
PROMPT = np.random.default_rng(0).integers(3, 256, 200).tolist()
STORED = {"device": 0, "host": 0, "storage": 192}


def write_model(folder, edited=False, **config):
    """The edit is of a single number, at the very end of a tensor."""
    weights = random_weights(CONFIG)
    weights["model.layers.0.self_attn.v_proj.weight"][-1, -1] += edited
    return str(write_checkpoint(folder, CONFIG | config, weights))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def launch(model, tmp_path):
    plain = {"model_path": model, "skip_tokenizer_init": True, "threads": 1, "max_total_tokens": 512}
    hicache_flags = {
        "enable_hierarchical_cache": True,
        "hicache_storage_dir": tmp_path / "kv",
        "chunked_prefill_size": 72,
    }
    return lambda **flags: Engine(**plain | hicache_flags | flags)


def ask(engine, **fields):
    """Returns the output logprobs, and where the prompt's KV came from."""
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    meta = engine.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True, **fields)["meta_info"]
    return meta["output_token_logprobs"], meta["cached_tokens_details"]


def ask_once(launch, **flags):
    with launch(**flags) as engine:
        return ask(engine)


@pytest.mark.parametrize("flags", [{}, {"kv_cache_dtype": "int8", "quantization": "int8"}])
def test_a_prompt_is_there_after_a_restart_with_other_limits(launch, model, tmp_path, flags):
    answer, found = ask_once(launch, **flags)
    moved = shutil.copytree(model, tmp_path / "moved")
    others = {"model_path": moved, "threads": 2, "max_total_tokens": 256, "chunked_prefill_size": 5}
    assert (found, ask_once(launch, **flags | others)) == (None, (answer, STORED))


@pytest.mark.parametrize("family", ["mistral", "gemma3", "gpt_oss", "deepseek_v3", "deepseek_v32"])
def test_windows_and_latent_heads_come_back(launch, tmp_path, family):
    config = CONFIG | FAMILIES[family]
    flags = {"model_path": write_checkpoint(tmp_path / family, config, random_weights(config))}
    answer, _ = ask_once(launch, **flags, swa_full_tokens_ratio=0.01)
    assert ask_once(launch, **flags) == (answer, STORED)


def test_host_memory_alone_serves_a_flushed_prefix(launch, tmp_path):
    with launch(hicache_ratio=2, hicache_storage_size=0) as engine:
        answer, _ = ask(engine)
        engine.flush_cache(5)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert ask(engine) == (answer, {"device": 0, "host": 192})
    assert not (tmp_path / "kv").exists()


def test_other_weights_and_salts_find_nothing(launch, tmp_path):
    edited = write_model(tmp_path / "edited", edited=True)
    with launch() as engine:
        answer, _ = ask(engine)
        assert [ask(engine, **{field: "a"}) for field in ("cache_salt", "extra_key")] == [(answer, None)] * 2
        assert engine.update_weights_from_disk(edited)[0]
        other, found = ask(engine)
    assert (found, ask_once(launch, model_path=edited)) == (None, (other, None))
    assert other != answer
    with launch() as engine:
        assert ask(engine) == (answer, STORED)
        engine.update_weights_from_disk(edited)
        assert ask(engine) == (other, STORED)


def test_an_adapter_counts_by_its_content(launch, model, tmp_path):
    first, second = (write_adapter(tmp_path / str(seed), model, seed=seed) for seed in (0, 1))
    with launch(lora_paths=[f"a={first}"]) as engine:
        answer, _ = ask(engine, lora_path="a")
    with launch(lora_paths=[f"a={second}", f"b={first}"]) as engine:
        assert [ask(engine)[1], ask(engine, lora_path="a")[1]] == [None, None]
        assert ask(engine, lora_path="b") == (answer, STORED)


def test_whatever_changes_the_bits_changes_the_provenance(model, tmp_path, monkeypatch):
    def provenance(instruction_set=None, **flags):
        args = {"model_path": model, "skip_tokenizer_init": True, "enable_hierarchical_cache": True} | flags
        return load_model(ModelArgs(**args), CpuBackend(1, instruction_set)).info.provenance

    digests = [
        *map(provenance, instruction_sets()),
        provenance(dtype="float32"),
        provenance(quantization="int8"),
        provenance(kv_cache_dtype="int8"),
        provenance(json_model_override_args={"rope_theta": 500.0}),
        provenance(model_path=write_model(tmp_path, edited=True)),
    ]
    monkeypatch.setattr("headrace.runner.provenance._code", lambda: [b"another build"])
    digests.append(provenance())
    assert len(set(digests)) == len(digests)


def test_damaged_files_are_misses_and_are_replaced(launch, tmp_path):
    answer, _ = ask_once(launch)
    for file in (tmp_path / "kv").iterdir():
        file.write_bytes(file.read_bytes()[:-9] + b"something")
    assert [ask_once(launch), ask_once(launch)] == [(answer, None), (answer, STORED)]


def test_a_small_folder_keeps_the_start_of_a_prompt(launch, tmp_path):
    answer, _ = ask_once(launch, hicache_storage_size="40Ki")
    files = list((tmp_path / "kv").iterdir())
    assert 0 < sum(file.stat().st_size for file in files) <= 40 << 10
    again, found = ask_once(launch, hicache_storage_size="40Ki")
    assert (again, found["storage"]) == (answer, 16 * len(files))


def test_a_disk_that_takes_no_file_harms_no_request(launch, tmp_path):
    answer, _ = ask_once(launch, enable_hierarchical_cache=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with launch() as engine:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            answers = [ask(engine)[0], engine.flush_cache(5).success, ask(engine)[0]]
            engine.shutdown()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (answers, list((tmp_path / "kv").iterdir())) == ([answer, True, answer], [])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"disable_radix_cache": True}, "--disable-radix-cache"),
        ({"is_embedding": True}, "an embedding model"),
        ({"hicache_storage_dir": __file__}, "another --hicache-storage-dir"),
        ({"hicache_storage_size": 0}, "nowhere to keep KV"),
        ({"hicache_size": 1e6}, "--hicache-size asks for"),
        ({"hicache_storage_backend": "mooncake"}, "Choose from file"),
    ],
)
def test_a_launch_that_cannot_work_names_its_cause(launch, flags, named):
    with pytest.raises(LaunchError, match=named):
        launch(**flags)
