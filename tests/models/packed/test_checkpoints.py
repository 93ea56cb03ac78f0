"""Whole quantised checkpoints, against transformers on the same values in float32."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.models.checkpoint import open_checkpoint
from headrace.models.storage import Precision
from tests.support.oracle import compare, load_oracle
from tests.support.packing import write_packed
from tests.support.plans import FLOAT32_SET, load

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
    ],
)
def test_it_agrees_with_transformers_and_stays_compact(tmp_path, form, family, stored, caplog):
    packed, plain = write_packed(tmp_path, form, family)
    oracle = load_oracle(plain)
    for backend in ("reference", FLOAT32_SET):
        model, info = load(packed, backend)
        assert compare(oracle, model, PROMPT, 4)[0].mean() < (0.01 if stored == "int4" else 0.004), backend
    assert model.weights.held[next(name for name in model.weights.held if "down_proj.w" in name)].storage.name == stored
    estimate = open_checkpoint(ServerArgs(model_path=str(packed))).open_tensors().nbytes(Precision())
    assert info.model.weight_bytes == pytest.approx(estimate, rel=0.1)
    assert info.model.weight_bytes < (packed / "model.safetensors").stat().st_size * 1.2
    assert "expanded" not in caplog.text and "no use" not in caplog.text


def test_experts_with_an_activation_order_are_expanded(tmp_path, caplog):
    packed, plain = write_packed(tmp_path, "gptq", "mixtral")
    assert compare(load_oracle(plain), load(packed)[0], PROMPT, 4)[0].mean() < 0.02
    assert caplog.text.count("expanded") == 1


def test_the_mxfp4_of_these_tests_is_that_of_transformers(tmp_path):
    packed, plain = (load_file(each / "model.safetensors") for each in write_packed(tmp_path, "mxfp4", "gpt_oss"))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    unpacked = convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"], dtype=torch.float32)
    assert torch.equal(unpacked, plain[name])


def test_codes_without_their_config_are_refused(tmp_path):
    packed, _ = write_packed(tmp_path, "fp8-block")
    with pytest.raises(LaunchError, match=r"q_proj\.weight is F8_E4M3"):
        load(packed, json_model_override_args={"quantization_config": None})
