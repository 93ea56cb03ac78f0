"""Each family and each block type, as llama.cpp's converter and quantizer write them, against llama-server."""

import numpy as np
import pytest

from headrace.formats.gguf.header import read_header
from headrace.models.loading.gguf.blocks import TYPES
from tests.llama_cpp.programs import ask, quantize, write_flat_importance_matrix
from tests.models.gguf.families import CASES, PROMPT, error_against, own_answer
from tests.support.plans import FLOAT32_SET

pytestmark = pytest.mark.llama_cpp

BLOCK_TYPES = {kind.name: number for number, kind in TYPES.items() if kind.block_format}


@pytest.mark.parametrize("family", CASES)
def test_a_float_file_gives_the_answers_of_its_original(converted, family):
    """This test runs none of the programs, so it can check a converter that is newer than they are."""
    original, path = converted(family)
    assert np.abs(own_answer(path, PROMPT[:24]) - own_answer(original, PROMPT[:24])).mean() < 1e-4


@pytest.mark.parametrize("family", CASES)
def test_a_float_file_agrees_with_llama_server(converted, family):
    _, path = converted(family)
    answer = ask(path, PROMPT)
    for backend in ("reference", FLOAT32_SET):
        assert error_against(answer, path, backend) < 0.004


def check_quantized(path):
    """Wherever something is rounded, this takes the median error, because one token may then get another expert."""
    # llama-server rounds activations for a quantized matrix, so the exact answer comes from a copy in F32.
    exact = ask(quantize(path, "F32"), PROMPT)
    if any(TYPES[info.type].name in ("Q4_K", "Q5_K", "Q6_K") for info in read_header(path).tensors.values()):
        # Headrace rounds these types' products of two scales to float16.
        assert error_against(exact, path, "reference", np.median) < 0.02
    else:
        assert error_against(exact, path, "reference") < 0.004
    # Here both servers round activations to 8 bits, in different ways. On these models that moves each by up to 0.1.
    assert error_against(ask(path, PROMPT), path, FLOAT32_SET, np.median) < 0.15


@pytest.mark.parametrize("family", CASES)
def test_a_q4_k_m_file_agrees_with_llama_server(converted, family):
    check_quantized(quantize(converted(family)[1], "Q4_K_M"))


@pytest.mark.parametrize("block_type", BLOCK_TYPES)
@pytest.mark.parametrize("family", ["qwen3_5_moe"])
def test_each_block_type_agrees_with_llama_server(converted, tmp_path, family, block_type):
    _, path = converted(family)
    importance = write_flat_importance_matrix(path, tmp_path / "importance.dat")
    path = quantize(path, "Q8_0", "--imatrix", importance, "--tensor-type", f"blk={block_type}")
    tensors = read_header(path).tensors
    assert {tensors[f"blk.0.{name}.weight"].type for name in ("ssm_out", "ffn_down_exps")} == {BLOCK_TYPES[block_type]}
    check_quantized(path)
