"""ModelOpt's settings, --quantization on a quantized checkpoint, and the estimates made from a config alone."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.quantization.methods import read_quantization_config
from tests.support.plans import generate, load
from tests.support.quantized_checkpoints import write_quantized

DOWN = "model.layers.0.mlp.down_proj"


def move_settings_to_their_file(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_algo": config.pop("quantization_config")["quant_algo"], "exclude_modules": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    fields = {"producer": {"name": "modelopt"}, "quantization": settings | changes}
    (folder / "hf_quant_config.json").write_text(json.dumps(fields))
    return folder


def logprobs(model, **flags):
    return generate(load(model, "cpu", **flags)[0], list(range(1, 20)), 2)


@pytest.mark.parametrize(("form", "flag"), [("modelopt-nvfp4", "modelopt_fp4"), ("modelopt-fp8", "fp8")])
def test_settings_in_hf_quant_config_and_a_matching_flag_give_the_same_model(tmp_path, form, flag):
    quantized, _ = write_quantized(tmp_path, form)
    expected = logprobs(quantized)
    assert logprobs(move_settings_to_their_file(quantized), quantization=flag) == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"group_size": 32}, "group_size of 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "MXFP8"}}}, "MXFP8"),
    ],
)
def test_unsupported_settings_are_refused_before_any_weights_are_downloaded(hub, tmp_path, change, named):
    quantized, _ = write_quantized(tmp_path / "own", "modelopt-nvfp4")
    shutil.copytree(move_settings_to_their_file(quantized, **change), hub.folder, dirs_exist_ok=True)
    with pytest.raises(LaunchError, match=named):
        open_checkpoint(ModelArgs(model_path="org/tiny"))


@pytest.mark.parametrize(
    ("form", "accepted", "refused"),
    [("fp8-block", "fp8", "modelopt"), ("modelopt-fp8", "modelopt_fp8", "modelopt_fp4"), ("awq", "int8", "fp8")],
)
def test_the_flag_must_name_the_checkpoints_format(tmp_path, form, accepted, refused):
    quantized, plain = write_quantized(tmp_path, form)
    open_checkpoint(ModelArgs(model_path=str(quantized), quantization=accepted))
    for folder in quantized, plain:
        with pytest.raises(LaunchError, match=f"--quantization {refused} needs a checkpoint"):
            open_checkpoint(ModelArgs(model_path=str(folder), quantization=refused))


@pytest.mark.parametrize(
    ("name", "source", "change", "named"),
    [
        ("weight_scale_2", "weight_scale_2", lambda scale: scale * np.inf, "must be finite"),
        ("weight_scale", "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "negative or not finite"),
        ("weight_scale", "weight_scale", lambda scales: scales[1:], "has shape"),
        ("pre_quant_scale", "weight_scale_2", lambda scale: scale, "pre_quant_scale"),
    ],
)
def test_tensors_that_would_give_wrong_weights_are_refused(tmp_path, name, source, change, named):
    quantized, _ = write_quantized(tmp_path, "modelopt-nvfp4")
    tensors = {key: values.clone() for key, values in load_file(quantized / "model.safetensors").items()}
    tensors[f"{DOWN}.{name}"] = change(tensors[f"{DOWN}.{source}"]).clone()
    save_file(tensors, quantized / "model.safetensors")
    with pytest.raises(LaunchError, match=named):
        load(quantized)


MODULES = [
    "model.embed_tokens", "lm_head", "model.layers.1.mlp.gate", "model.layers.1.self_attn.q_proj",
    "model.layers.10.self_attn.q_proj", "model.layers.1.mlp.experts.7.down_proj",
]  # fmt: skip
MIXED = {
    "lm_head": {"quant_algo": "W4A16_NVFP4"},
    "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.language_model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "ignore": ["re:.*layers.10.*"],
    "config_groups": {
        "a": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8}},
        "b": {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "symmetric": False}},
    },
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*"]}, [None, None, 4.5, 4.5]),
        ({"quant_algo": "FP8", "ignore": ["backbone.layers.1", "mtp.layers.10*"]}, [None, None, 8.25, None]),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, [4.5, 8.25, None, 4.5]),
        ({"quant_method": "fp8", "modules_to_not_convert": ["q_proj"]}, [None, None, None, 8.25]),
        ({"quant_method": "mxfp4"}, [None, None, None, 4.5]),
        ({"quant_method": "gptq", "bits": 8}, [None, 8.5, 8.5, 8.5]),
        ({"quant_method": "awq"}, [None, 5, 5, 5]),
        (COMPRESSED, [None, 8.25, None, 5]),
    ],
)
def test_a_config_predicts_each_modules_bits(config, expected):
    table, head, router, *layers = map(read_quantization_config(config).expected_bits, MODULES)
    assert (table, router) == (None, None) and [head, *layers] == expected
