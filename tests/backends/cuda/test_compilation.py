"""Every kernel goes through the real compiler and assembler, with the arguments that serving would give it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.backends.cuda import kernels as kernel_package


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def launched_kernels():
    sources = "".join(path.read_text() for path in Path(kernel_package.__file__).parent.glob("*.py"))
    return {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", sources) if re.search(rf"\b{name}\[", sources)}


@pytest.mark.parametrize(
    ("chip", "model", "mode"),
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
def test_kernels_compile_fit_the_chip_and_are_all_warmed_up(chip, model, mode):
    command = [sys.executable, "-m", "tests.backends.cuda.ahead_of_time", chip, model, mode]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3])
    kernels = list(map(json.loads, output.splitlines()))
    unused = {"_merge"} if mode == "deterministic" else set()
    assert {kernel["name"] for kernel in kernels} == launched_kernels() - unused
    assert [kernel for kernel in kernels if not kernel["warmed"] or kernel["shared"] > kernel["limit"]] == []
    if "float" in model:
        return
    # The sine of a large angle is reduced in a small array on the stack. Any other stack is spilled registers.
    assert [kernel for kernel in kernels if kernel["stack"] and kernel["name"] != "_turns"] == []
    heavy = [kernel for kernel in kernels if kernel["name"] in ("_attend", "_matmul")]
    assert all(kernel["tensor_cores"] and kernel["pipelined"] for kernel in heavy)
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in ("_shrink", "_expand"))
    if mode == "deterministic":
        assert len({kernel["tensor_cores"] for kernel in heavy}) == 1
        assert sum(kernel["name"] == "_attend" for kernel in heavy) == 1
