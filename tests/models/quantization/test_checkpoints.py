"""Whole quantized checkpoints, against transformers on the same values in float32."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.weights.storage import Precision
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, generate, load
from tests.support.quantized_checkpoints import write_quantized

PROMPT = np.random.default_rng(0).integers(331, size=60).tolist()


@pytest.mark.parametrize(
    ("form", "family", "stored"),
    [
        ("fp8-tensor", "gemma3", "fp8"),
        ("fp8-block", "qwen3_moe", "fp8"),
        ("fp8-block", "deepseek_v3", "fp8"),
        ("awq", "mixtral", "int4"),
        ("gptq", "phi3", "int4"),
        ("mxfp4", "gpt_oss", "mxfp4"),
        ("modelopt-fp8", None, "fp8"),
        ("modelopt-nvfp4", "deepseek_v3", "nvfp4"),
        ("modelopt-mixed", None, "nvfp4"),
        ("modelopt-mixed", "qwen3_moe", "nvfp4"),
    ],
)
def test_a_quantized_checkpoint_matches_transformers_and_stays_quantized(tmp_path, form, family, stored, caplog):
    quantized, plain = write_quantized(tmp_path, form, family)
    oracle = load_oracle(plain)
    for backend in ("reference", FLOAT32_SET):
        model, info = load(quantized, backend)
        assert compare(oracle, model, PROMPT, 4)[0].mean() < 0.004, backend
    assert (
        model.weights.parameters[next(name for name in model.weights.parameters if "down_proj.w" in name)].storage.name
        == stored
    )
    estimate = open_checkpoint(ModelArgs(model_path=str(quantized))).open_tensors().nbytes(Precision())
    assert info.model.weight_bytes == pytest.approx(estimate, rel=0.1)
    assert info.model.weight_bytes < (quantized / "model.safetensors").stat().st_size * 1.2
    assert "dequantized" not in caplog.text and "no use" not in caplog.text


def test_experts_with_an_activation_order_are_dequantized(tmp_path, caplog):
    quantized, plain = write_quantized(tmp_path, "gptq", "mixtral")
    assert compare(load_oracle(plain), load(quantized)[0], PROMPT, 4)[0].mean() < 0.004
    assert caplog.text.count("dequantized") == 1


def test_the_mxfp4_of_these_tests_is_that_of_transformers(tmp_path):
    quantized, plain = (load_file(each / "model.safetensors") for each in write_quantized(tmp_path, "mxfp4", "gpt_oss"))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    unpacked = convert_moe_packed_tensors(quantized[f"{name}_blocks"], quantized[f"{name}_scales"], dtype=torch.float32)
    assert torch.equal(unpacked, plain[name])


def test_codes_without_their_config_are_refused(tmp_path):
    quantized, _ = write_quantized(tmp_path, "fp8-block")
    with pytest.raises(LaunchError, match=r"q_proj\.weight is F8_E4M3"):
        load(quantized, json_model_override_args={"quantization_config": None})


GPTQ_SIDECAR = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, "model_file_base_name": None}
AWQ_SIDECAR = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}


def with_sidecar(quantized, file, fields, weights="model"):
    config = json.loads((quantized / "config.json").read_text())
    del config["quantization_config"]
    (quantized / "config.json").write_text(json.dumps(config))
    (quantized / file).write_text(json.dumps(fields))
    (quantized / "model.safetensors").rename(quantized / f"{weights}.safetensors")
    return quantized


def logprobs(model):
    return generate(load(model, "cpu")[0], PROMPT, 2)


@pytest.mark.parametrize(
    ("form", "file", "fields", "weights"),
    [
        ("gptq", "quantize_config.json", GPTQ_SIDECAR, "model"),
        ("gptq", "quantize_config.json", GPTQ_SIDECAR, "gptq_model-4bit-32g"),
        ("gptq", "quantize_config.json", GPTQ_SIDECAR | {"model_file_base_name": "mine"}, "mine"),
        ("gptq", "quantize_config.json", GPTQ_SIDECAR | {"model_file_base_name": "renamed-since"}, "model"),
        ("gptq", "quant_config.json", GPTQ_SIDECAR | {"quant_method": "gptq"}, "model"),
        ("awq", "quant_config.json", AWQ_SIDECAR, "model"),
        ("awq", "quantize_config.json", AWQ_SIDECAR, "model"),
    ],
)
def test_settings_in_a_sidecar_file_give_the_same_model(tmp_path, form, file, fields, weights):
    quantized, _ = write_quantized(tmp_path, form)
    expected = logprobs(quantized)
    assert logprobs(with_sidecar(quantized, file, fields, weights)) == expected


def test_a_sidecar_and_renamed_weights_are_downloaded_once(hub, tmp_path):
    quantized, _ = write_quantized(tmp_path / "own", "gptq")
    expected = logprobs(quantized)
    for file in hub.folder.glob("model*"):
        file.unlink()
    with_sidecar(quantized, "quantize_config.json", GPTQ_SIDECAR, "gptq_model-4bit-32g")
    shutil.copytree(quantized, hub.folder, dirs_exist_ok=True)
    assert logprobs("org/tiny") == expected
    hub.error = AssertionError("a cached model needs no network")
    assert logprobs("org/tiny") == expected


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("quant_config.json", {"version": "GEMV"}, "version"),
        ("quant_config.json", {"w_bit": 3}, "bits"),
        ("notes.json", {}, "no quantization_config, quantize_config.json or quant_config.json"),
    ],
)
def test_a_sidecar_that_is_unsupported_or_absent_is_refused_by_name(tmp_path, file, change, named):
    with pytest.raises(LaunchError, match=named):
        load(with_sidecar(write_quantized(tmp_path, "awq")[0], file, AWQ_SIDECAR | change))


def test_a_sidecar_left_beside_float_weights_is_ignored(tmp_path):
    _, plain = write_quantized(tmp_path, "gptq")
    expected = logprobs(plain)
    (plain / "quantize_config.json").write_text(json.dumps(GPTQ_SIDECAR | {"bits": 3}))
    assert logprobs(plain) == expected
