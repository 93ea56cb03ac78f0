"""Each layout against the library that defines it."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from headrace.backends.quantized import dequantize
from headrace.core.errors import LaunchError
from headrace.models.quantization.base import fp8_matrix, integer_matrix, mxfp4_matrix
from headrace.models.quantization.methods import find_quantized_weights, read_quantization_config
from headrace.models.weights.storage import storage_of
from headrace.models.weights.tensors import Safetensors
from tests.models.quantization.samples import INPUTS, OUTPUTS, WRITTEN

STORED = {
    "awq": "int4",
    "gptq-4": "int4",
    "gptq-8": "int8",
    "gptq-order": "int4",
    "compressed-w4": "int4",
    "compressed-w4-asymmetric": "int4",
    "compressed-w8": "int8",
    "compressed-w8-packed": "int8",
    "compressed-w8-asymmetric": "float32",
    "compressed-fp8-tensor": "fp8",
    "compressed-fp8-channel": "fp8",
    "compressed-fp8-block": "fp8",
    "compressed-mxfp4": "mxfp4",
    "compressed-nvfp4": "nvfp4",
    "modelopt-nvfp4": "nvfp4",
}


def settings(sample):
    with safe_open(WRITTEN / f"{sample}.safetensors", "numpy") as file:
        return json.loads(file.metadata()["quantization_config"])


def read(sample, **changes):
    files = Safetensors(WRITTEN, [f"{sample}.safetensors"])
    quantized, shapes = find_quantized_weights(files, settings(sample) | changes)
    assert shapes == dict.fromkeys(["proj.weight", "expected"], (OUTPUTS, INPUTS))
    return quantized["proj.weight"].read(), files.read("expected", (OUTPUTS, INPUTS))


@pytest.mark.parametrize("sample", STORED)
def test_a_matrix_is_what_its_library_unpacks(sample):
    values, expected = read(sample)
    assert storage_of(values).name == STORED[sample]
    # compressed-tensors unpacks NVFP4 in bfloat16, so each weight is off by up to half of its last place.
    rtol = 2**-8 if sample == "compressed-nvfp4" else 1e-7
    np.testing.assert_allclose(dequantize(values), expected, rtol=rtol, atol=np.abs(expected).max() / 500)


def test_the_second_gptq_format_saves_its_zeros_as_they_are():
    (first, _), (second, _) = read("gptq-4"), read("gptq-4", checkpoint_format="gptq_v2")
    np.testing.assert_allclose(dequantize(second) - dequantize(first), first.scales.repeat(32, axis=1), rtol=0.01)


@pytest.mark.parametrize(
    ("sample", "change", "named"),
    [
        ("awq", {"version": "gemv"}, "version"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"quant_method": None}, "quant_method"),
        ("gptq-4", {"bits": 3}, "bits"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("gptq-4", {"rotation": "hadamard"}, "rotation"),
        ("compressed-w4", {"format": "marlin-24"}, "marlin-24"),
        ("compressed-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed-w4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-w4", {"config_groups": {"0": {"weights": {"num_bits": 3}}}}, "num_bits"),
        ("compressed-w4", {"config_groups": {"0": {"weights": {"strategy": "tensor_group"}}}}, "tensor_group"),
        ("compressed-w4", {"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
    ],
)
def test_an_unsupported_setting_is_named(sample, change, named):
    with pytest.raises(LaunchError, match=named):
        read_quantization_config(settings(sample) | change)


def test_scales_that_the_config_does_not_explain_are_refused():
    with pytest.raises(LaunchError, match="proj has 2 scales for 128 values"):
        read("awq", group_size=32)


def test_mxfp4_holds_every_scale_of_the_published_gpt_oss():
    exponents, sixes = np.arange(115, 137, dtype=np.uint8)[:, None], np.full((22, 16), 0x77, np.uint8)
    assert np.array_equal(dequantize(mxfp4_matrix("proj", sixes, exponents))[:, 0], 6 * 2.0 ** np.arange(-12, 10))


def test_damaged_values_are_refused():
    codes, scales, groups = np.zeros((2, 32), np.uint8), np.ones((2, 1), np.float32), np.zeros(32, int)
    for damaged in (
        lambda: fp8_matrix("proj", codes + 0x7F, scales, groups),
        lambda: fp8_matrix("proj", codes + 0xFF, scales, groups),
        lambda: fp8_matrix("proj", codes, scales * np.inf, groups),
        lambda: integer_matrix("proj", codes, 4, scales * np.nan, None, groups),
        lambda: integer_matrix("proj", codes, 4, scales, None, groups + 1),
        lambda: mxfp4_matrix("proj", codes[:, :16], codes[:, :1] + 255),
    ):
        with pytest.raises(LaunchError, match="proj"):
            damaged()


@pytest.mark.parametrize(("inputs", "group"), [(64, 16), (40, 40)])
def test_groups_that_are_not_whole_blocks_are_dequantized(inputs, group):
    codes, groups = np.full((1, inputs), 0x38, np.uint8), np.arange(inputs) // group  # 0x38 is 1.0 in FP8
    scales = np.arange(1, 5, dtype=np.float32)[None]
    assert np.array_equal(fp8_matrix("proj", codes, scales, groups)[0], groups + 1)
    assert np.array_equal(integer_matrix("proj", codes // 8, 4, scales, None, groups)[0], -groups - 1)
