import json
import logging

import numpy as np
import pytest

from headrace.core.errors import LaunchError
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.plans import FLOAT32_SET, generate, load

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def weights(config):
    return random_weights(config)


def answer(folder, backend="reference", **args):
    return generate(load(folder, backend, **args)[0], list(range(3, 23)), 3)


def widened(weights):
    return {name: values.astype(np.float32) for name, values in weights.items()}


def test_a_tied_pair_may_be_saved_under_either_name_or_both(tmp_path, config, weights):
    both = weights | {HEAD: weights[TABLE]}
    expected = answer(write_checkpoint(tmp_path, config, both))
    untied_bytes = load(tmp_path)[1].model.weight_bytes
    for dropped in (TABLE, HEAD, None):
        saved = {name: values for name, values in both.items() if name != dropped}
        write_checkpoint(tmp_path, config | {"tie_word_embeddings": True}, saved)
        assert answer(tmp_path) == expected
        assert load(tmp_path)[1].model.weight_bytes == untied_bytes - weights[TABLE].nbytes


def test_a_head_that_differs_is_not_tied(tmp_path, config, weights, caplog):
    expected = answer(write_checkpoint(tmp_path, config, weights))
    assert answer(tmp_path, json_model_override_args={"tie_word_embeddings": True}) == expected
    assert "kept apart" in caplog.text


@pytest.mark.parametrize("backend", ["reference", FLOAT32_SET])
def test_dtypes_may_be_mixed_even_within_a_fused_matrix(tmp_path, config, weights, backend):
    halves = {name: weights[name].astype(np.float16) for name in (KEYS, HEAD, "model.norm.weight")}
    expected = answer(write_checkpoint(tmp_path, config, widened(weights | halves)), backend, dtype="float32")
    scored, _ = answer(write_checkpoint(tmp_path, config, weights | halves), backend)
    assert [each.logprob for each in scored] == pytest.approx([each.logprob for each in expected[0]], abs=1e-4)


@pytest.mark.parametrize(
    ("saved", "flag", "stored"),
    [
        ("bfloat16", "auto", "bfloat16"),
        ("float16", "auto", "float16"),
        ("float32", "auto", "float16"),
        ("float32", "float32", "float32"),
        ("float32", "bfloat16", "bfloat16"),
        ("bfloat16", "half", "float16"),
        ("float16", "float", "float32"),
    ],
)
def test_dtype_decides_how_weights_are_stored(tmp_path, config, saved, flag, stored, caplog):
    caplog.set_level(logging.INFO, "headrace")
    config["torch_dtype"] = saved
    weights = random_weights(config)
    _, info = load(write_checkpoint(tmp_path, config, weights), dtype=flag)
    assert info.model.dtype == stored
    rounded = widened({name: values.astype(stored) if values.ndim == 2 else values for name, values in weights.items()})
    exact, _ = answer(write_checkpoint(tmp_path / "rounded", config, rounded), FLOAT32_SET, dtype="float32")
    converted, _ = answer(tmp_path, FLOAT32_SET, dtype=flag)
    assert [each.logprob for each in converted] == pytest.approx([each.logprob for each in exact], abs=1e-4)
    assert ("Storing float32 weights as float16" in caplog.text) == ((saved, flag) == ("float32", "auto"))


def test_a_value_beyond_float16_never_overflows(tmp_path, config, weights):
    weights = widened(weights)
    weights[TABLE][5, 0] = 1e6
    write_checkpoint(tmp_path, config, weights)
    narrowed, exact = answer(tmp_path)[0], answer(tmp_path, dtype="float32")[0]
    assert [each.logprob for each in narrowed] == pytest.approx([each.logprob for each in exact], abs=0.01)
    with pytest.raises(LaunchError, match=f"{TABLE} holds values too large for float16"):
        load(tmp_path, dtype="float16")


def test_every_tensor_is_required_and_its_shape_is_checked(tmp_path, config):
    config |= {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "attention_bias": True}
    weights = random_weights(config)
    for name in weights:
        write_checkpoint(tmp_path, config, weights | {name: weights[name][1:]})
        with pytest.raises(LaunchError, match=f"{name} has shape"):
            load(tmp_path)
        write_checkpoint(tmp_path, config, {other: weights[other] for other in weights if other != name})
        with pytest.raises(LaunchError, match=f"no tensor {name}"):
            load(tmp_path)


def test_an_integer_tensor_is_refused(tmp_path, config, weights):
    write_checkpoint(tmp_path, config, weights | {KEYS: weights[KEYS].astype(np.int8)})
    with pytest.raises(LaunchError, match=f"{KEYS} is I8"):
        load(tmp_path)


def test_unused_tensors_are_reported(tmp_path, config, weights, caplog):
    load(write_checkpoint(tmp_path, config, weights | {"model.rotary_emb.inv_freq": np.ones(11, np.float32)}))
    assert "no use" not in caplog.text
    load(tmp_path, json_model_override_args={"num_hidden_layers": 1})
    assert "no use for 9 of the checkpoint's tensors" in caplog.text


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.bias", "model.layers.0.self_attn.q_norm.weight"])
def test_a_tensor_that_a_loaded_layer_would_ignore_is_refused(tmp_path, config, weights, name):
    write_checkpoint(tmp_path, config, weights | {name: np.ones(44, np.float32)})
    with pytest.raises(LaunchError, match=f"has {name}, which config.json has no use for"):
        load(tmp_path)


def test_a_bias_of_zeros_is_ignored(tmp_path, config, weights, caplog):
    load(write_checkpoint(tmp_path, config, weights | {KEYS.replace("weight", "bias"): np.zeros(44, np.float32)}))
    assert "no use" not in caplog.text


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_shard_is_named(tmp_path, config, weights, kept):
    shard = write_checkpoint(tmp_path, config, weights, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(LaunchError, match=f"{shard.name} is truncated"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "model-00002-of-00002.safetensors"])
def test_a_missing_file_is_named(tmp_path, config, weights, file):
    (write_checkpoint(tmp_path, config, weights, shards=2) / file).unlink()
    with pytest.raises(LaunchError, match=f"has no {file}"):
        load(tmp_path)


@pytest.mark.parametrize(("index", "named"), [({}, "weight_map"), ({"weight_map": {TABLE: "../x"}}, "outside")])
def test_a_bad_index_is_named(tmp_path, config, weights, index, named):
    (write_checkpoint(tmp_path, config, weights, 2) / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LaunchError, match=f"index.json.*{named}"):
        load(tmp_path)


def test_weights_under_another_name_are_not_read(tmp_path, config):
    (tmp_path / "consolidated.00.pth").touch()
    for missing in ("config.json", "model.safetensors"):
        with pytest.raises(LaunchError, match=rf"has no {missing}.*as safetensors or as pytorch_model\.bin"):
            load(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
