"""Every kernel goes through the real compiler and assembler, with the arguments that serving would give it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.backends.cuda import kernels as kernel_package

EXPERT_KERNELS = {"_route", "_multiply_experts", "_combine"}
RECURRENT_KERNELS = {"_gather", "_convolve", "_scan", "_gated_norm"}
QUERY_KEY_KERNELS = {"_mean_squares", "_normalize", "_scale_by_position"}
NON_LLAMA_KERNELS = (
    EXPERT_KERNELS
    | QUERY_KEY_KERNELS
    | RECURRENT_KERNELS
    | {"_quantized_matmul", "_latent_store", "_activate", "_apply_gate", "_scale_add"}
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def launched_kernels():
    sources = "".join(path.read_text() for path in Path(kernel_package.__file__).parent.glob("*.py"))
    return {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", sources) if re.search(rf"\b{name}\[", sources)}


def compiled(gpu, model, mode):
    command = [sys.executable, "-m", "tests.backends.cuda.ahead_of_time", gpu, model, mode]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3])
    kernels = list(map(json.loads, output.splitlines()))
    assert [kernel for kernel in kernels if not kernel["warmed"] or kernel["shared"] > kernel["limit"]] == []
    return kernels


@pytest.mark.parametrize(
    ("gpu", "model", "mode"),
    [
        ("sm_90", "llama-3.1-8b", "fast"),
        slow("sm_90", "llama-3.1-8b", "deterministic"),
        slow("sm_80", "llama-3.1-8b", "fast"),
        slow("sm_80", "llama-3.1-8b", "deterministic"),
        slow("sm_90", "qwen2.5-7b", "deterministic"),
        slow("sm_89", "qwen3-0.6b", "fast"),
        slow("sm_90", "odd-float16", "fast"),
        slow("sm_89", "wide-float32", "fast"),
    ],
)
def test_kernels_compile_fit_the_gpu_and_are_all_warmed_up(gpu, model, mode):
    kernels = compiled(gpu, model, mode)
    unused = NON_LLAMA_KERNELS | ({"_merge"} if mode == "deterministic" else set())
    assert {kernel["name"] for kernel in kernels} == launched_kernels() - unused
    if "float" in model:
        return
    # The sine of a large angle is reduced in a small array on the stack. Any other stack is spilled registers.
    assert [kernel for kernel in kernels if kernel["stack"] and kernel["name"] != "_cos_sin"] == []
    heavy = [kernel for kernel in kernels if kernel["name"] in ("_attend", "_matmul")]
    assert all(kernel["tensor_cores"] and kernel["pipelined"] for kernel in heavy)
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in ("_shrink", "_expand"))
    if mode == "deterministic":
        assert len({kernel["tensor_cores"] for kernel in heavy}) == 1
        assert sum(kernel["name"] == "_attend" for kernel in heavy) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "model", "mode", "needed"),
    [
        ("sm_90", "gemma-2-9b-int4", "fast", {"_quantized_matmul", "_activate"}),
        ("sm_90", "gemma-4-26b-a4b", "fast", EXPERT_KERNELS | {"_apply_gate", "_scale_add"}),
        ("sm_90", "llada2-mini", "fast", EXPERT_KERNELS),
        ("sm_89", "gemma-2-9b-int4", "deterministic", {"_quantized_matmul"}),
        ("sm_90", "gpt-oss-20b", "fast", EXPERT_KERNELS),
        ("sm_80", "gpt-oss-20b", "deterministic", EXPERT_KERNELS),
        ("sm_90", "deepseek-v3", "fast", {"_latent_store"}),
        ("sm_89", "deepseek-v3", "fast", {"_latent_store"}),
        ("sm_89", "qwen3-30b-a3b", "fast", EXPERT_KERNELS),
        ("sm_90", "qwen3-30b-a3b-iq3", "fast", EXPERT_KERNELS | {"_quantized_matmul"}),
        ("sm_90", "unlimited-ocr", "fast", EXPERT_KERNELS),
        ("sm_90", "qwen3.5-35b-a3b", "fast", RECURRENT_KERNELS),
        ("sm_80", "nemotron-h-56b", "fast", RECURRENT_KERNELS),
        ("sm_89", "granite-4-h-small", "fast", RECURRENT_KERNELS),
        ("sm_89", "lfm2-1.2b", "fast", RECURRENT_KERNELS - {"_scan"}),
        ("sm_90", "olmo-2-with-scaled-queries", "fast", QUERY_KEY_KERNELS),
        ("sm_90", "vision-encoder", "fast", {"_activate"}),
    ],
)
def test_the_other_families_kernels_compile_too(gpu, model, mode, needed):
    kernels = compiled(gpu, model, mode)
    assert needed <= {kernel["name"] for kernel in kernels}
    spare = 0 if gpu == "sm_90" else 64  # bytes of spilled registers
    assert [kernel for kernel in kernels if kernel["stack"] > spare and kernel["name"] != "_cos_sin"] == []
    heavy = [kernel for kernel in kernels if kernel["name"] in ("_attend", "_quantized_matmul", "_multiply_experts")]
    assert all(kernel["tensor_cores"] and kernel["pipelined"] for kernel in heavy)
    assert len({kernel["tensor_cores"] for kernel in heavy if kernel["name"] != "_attend"}) <= 1
