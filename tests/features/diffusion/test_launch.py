"""The dLLM launch arguments."""

import json

import pytest

from headrace import Engine
from headrace.config.flags import parse_launch_args
from headrace.core.errors import LaunchError
from headrace.core.info import DiffusionInfo
from headrace.features.diffusion.algorithms import JointThreshold, LowConfidence
from headrace.features.diffusion.launch import dllm_algorithm_of
from headrace.models.config import read_config
from tests.runner.distributed.rig import tensor_parallel
from tests.support.diffusion import DIFFUSION, answers, assert_alike, config_of, request, write_diffusion
from tests.support.plans import load


@pytest.fixture(scope="module")
def sdar(tmp_path_factory):
    return write_diffusion(tmp_path_factory.mktemp("sdar"), "sdar")


def algorithm(**flags):
    return dllm_algorithm_of(parse_launch_args({"model_path": "any"} | flags))


def test_settings_come_from_a_yaml_file_from_json_or_from_a_dict(tmp_path):
    (path := tmp_path / "settings.yaml").write_text("threshold: 1e-1\nblock_size: 8\nvectorized_decoding: true\n")
    for given in (path, str(path), '{"threshold": 0.1}', {"threshold": 0.1}):
        assert algorithm(dllm_algorithm="JointThreshold", dllm_algorithm_config=given) == JointThreshold(threshold=0.1)
    path.write_text("# nothing\n")
    assert algorithm(dllm_algorithm_config=path) == algorithm() == LowConfidence(threshold=0.95)


@pytest.mark.parametrize(("flag", "warns"), [("dllm_fdfo", False), ("no_dllm_fdfo", True)])
def test_sglangs_choice_of_scheduling_is_accepted(flag, warns, caplog):
    assert algorithm(**{flag: True}) == algorithm()
    assert ("dllm-fdfo" in caplog.text) == warns


@pytest.mark.parametrize(
    ("text", "named"),
    [(None, "No such file"), (b"- 1", "must be YAML"), (b"a: [", "must be YAML"), (b"\xff\x00", "must be YAML")],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, named):
    if text:
        (tmp_path / "settings").write_bytes(text)
    with pytest.raises(LaunchError, match=f"--dllm-algorithm-config .*settings: .*{named}"):
        algorithm(dllm_algorithm_config=tmp_path / "settings")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"dllm_algorithm": "Gemma4Renoise"}, "Choose from .*LowConfidence"),
        ({"dllm_algorithm_config": {"edit_threshold": 0.5}}, "LowConfidence has no setting 'edit_threshold'"),
        ({"dllm_algorithm_config": {"threshold": 2}}, "threshold"),
        ({"dllm_algorithm_config": {"threshold": float("nan")}}, "threshold"),
        ({"dllm_algorithm_config": {"block_size": 12}}, "block_size must be a power of two"),
        ({"dllm_algorithm_config": {"block_size": 4.5}}, "block_size must be a power of two .* not 4.5"),
        ({"json_model_override_args": {"block_size": 12}}, "block_size"),
        ({"json_model_override_args": {"mask_token_id": 331}}, "mask_token_id 331 is outside"),
        (
            {"json_model_override_args": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}},
            "sliding_window cannot be combined",
        ),
        ({"json_model_override_args": {"use_regular_causal": True}}, "use_regular_causal"),
        ({"is_embedding": True}, "--is-embedding.* a diffusion model"),
        ({"speculative_algorithm": "NGRAM"}, "--speculative-algorithm cannot be combined"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode cannot be combined"),
        ({"enable_hierarchical_cache": True, "hicache_storage_size": 0, "hicache_ratio": 1}, "--enable-hierarchical"),
        ({"enable_prefill_weight_versions": True}, "--enable-prefill-weight-versions cannot be combined"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(sdar, flags, named):
    with pytest.raises(LaunchError, match=named):
        Engine(model_path=sdar, skip_tokenizer_init=True, **flags)


@pytest.mark.parametrize("size", [16, 16.0, "16"])
def test_a_block_size_may_be_spelled_as_the_other_settings_are(sdar, size):
    assert load(sdar, skip_tokenizer_init=True, dllm_algorithm_config={"block_size": size})[1].limits.block == 16


def test_another_model_takes_no_algorithm_and_no_diffusion_draft(tiny_model, sdar):
    with pytest.raises(LaunchError, match="--dllm-algorithm is for diffusion models, and LlamaForCausalLM is not"):
        Engine(model_path=tiny_model, dllm_algorithm="LowConfidence")
    with pytest.raises(LaunchError, match="is a diffusion model"):
        Engine(model_path=tiny_model, speculative_algorithm="STANDALONE", speculative_draft_model_path=sdar)


@pytest.mark.parametrize(
    ("family", "blocks"),
    [
        ("sdar", DiffusionInfo(4, 151669)),
        ("sdar_moe", DiffusionInfo(4, 151669)),
        ("llada2_moe", DiffusionInfo(32, 156895)),
    ],
)
def test_a_published_config_need_not_state_its_blocks(tmp_path, family, blocks):
    config = config_of(family, vocab_size=157184)
    del config["mask_token_id"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = read_config(tmp_path, {})
    assert (found.architecture.diffusion, found.embedding, found.architecture.kv.has_sliding_window) == (
        blocks,
        None,
        False,
    )


@pytest.mark.parametrize("family", DIFFUSION)
def test_random_weights_are_as_large_as_saved_ones(tmp_path, family):
    folder = write_diffusion(tmp_path, family)
    saved, random = (load(folder, load_format=each)[1].model.weight_bytes for each in ("auto", "dummy"))
    assert saved == random


def test_an_update_from_disk_takes_llada2s_names(tmp_path):
    old, new = (write_diffusion(tmp_path / str(seed), "llada2_moe", seed) for seed in (0, 1))
    flags = {"skip_tokenizer_init": True, "threads": 1, "dllm_algorithm_config": {"block_size": 8}}
    asked = {"input_ids": [3, 4, 5], "sampling_params": {"temperature": 0, "max_new_tokens": 9, "ignore_eos": True}}
    with Engine(model_path=old, **flags) as updated, Engine(model_path=new, **flags) as fresh:
        before = updated.generate(**asked)["output_ids"]
        updated.update_weights_from_disk(str(new))
        assert before != updated.generate(**asked)["output_ids"] == fresh.generate(**asked)["output_ids"]


@pytest.mark.parametrize("family", ["sdar_moe", "llada2_moe"])
def test_two_ranks_give_one_ranks_answer(tmp_path, family):
    folder = write_diffusion(tmp_path, family, torch_dtype="float16", block_size=8)
    requests = [request(0, list(range(20, 41)), 6), request(1, [9], 9)]
    expected = answers(load(folder, "cpu", threads=1, skip_tokenizer_init=True)[0], requests, threshold=0.15)
    with tensor_parallel(folder, 2) as ranks:
        found = answers(ranks.model, requests, threshold=0.15)
    assert_alike(found, expected, 3e-3)
