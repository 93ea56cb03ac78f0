"""Matmuls in the superblock formats, and gated matmuls whose gate and up projections differ in format."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import Expert, MoeRouting
from headrace.backends.quantized import (
    FP8_32,
    INT4_OFFSET,
    INT6,
    IQ2_S,
    IQ2_XS,
    IQ3_S,
    IQ4_XS,
    NVFP4,
    Q2_K,
    Q3_K,
    SUPERBLOCK_SCHEMES,
    dequantize,
)
from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.test_moe import EXPERTS, TOKENS, assert_right_and_the_same_in_any_batch, logprobs_of
from tests.backends.cpu.test_weights import Matmul, exact_lora_pair, exact_rows, weights_in
from tests.support.superblocks import random_superblocks, scheme_name


def weights(weight_format, outputs, inputs, seed):
    make = random_superblocks if weight_format in SUPERBLOCK_SCHEMES else weights_in
    return make(weight_format, outputs, inputs, seed)


def assert_right_at_every_row_count(backend, parts, gated):
    rows = exact_rows(140, parts[0].shape[1])
    matmul = Matmul(backend, rows, parts, gated)
    found = matmul(range(len(rows)))
    np.testing.assert_allclose(
        found[:9], Matmul(ReferenceBackend(), rows, parts, gated)(range(9)), rtol=2e-5, atol=1e-4
    )
    for count in range(1, 10):
        assert (matmul(range(count)) == found[:count]).all()
    assert (matmul(range(len(rows))[::-1]) == found[::-1]).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("scheme", SUPERBLOCK_SCHEMES, ids=scheme_name)
def test_a_matmul_is_right_and_the_same_at_every_row_count(backend, scheme, gated):
    parts = [random_superblocks(scheme, outputs, 1280, seed) for seed, outputs in enumerate((21, 21 if gated else 3))]
    assert_right_at_every_row_count(backend, parts, gated)


@pytest.mark.parametrize("columns", [range(768), range(128, 512), range(32, 128)], ids=str)
@pytest.mark.parametrize("scheme", SUPERBLOCK_SCHEMES, ids=scheme_name)
def test_rows_read_back_exactly_from_the_expected_memory(backend, scheme, columns):
    values = random_superblocks(scheme, 32, 768).columns(columns)
    matrix = backend.ops.matrix([values])
    np.testing.assert_array_equal(backend.ops.read_rows(matrix, 0, 32), dequantize(values))
    row_scale_bytes = 0 if scheme.superblock else 4
    assert len(matrix.parts[0].memory()) == 32 * (len(columns) * values.scheme.bits_per_weight / 8 + row_scale_bytes)


def test_the_smaller_superblocks_of_a_shard_are_multiplied(backend):
    assert_right_at_every_row_count(backend, [random_superblocks(Q2_K, 21, 768).columns(range(64, 704))], gated=False)


def test_nvfp4_barely_rounds_its_activations(backend):
    rows, part = np.random.default_rng(0).normal(size=(5, 96)).astype(np.float32), random_superblocks(NVFP4, 40, 96)
    expected = Matmul(ReferenceBackend(), rows, [part])(range(5))
    np.testing.assert_allclose(Matmul(backend, rows, [part])(range(5)), expected, atol=1e-3)


@pytest.mark.parametrize(
    "formats",
    [(INT4_OFFSET, INT6), (IQ2_XS, IQ2_S), (IQ4_XS, Q3_K), (np.float16, IQ3_S), (NVFP4, FP8_32)],
    ids=["two-integers", "two-codebooks", "two-superblocks", "floats", "two-operands"],
)
def test_a_gate_and_an_up_matrix_may_differ_in_format(backend, formats):
    assert_right_at_every_row_count(backend, [weights(each, 41, 256, 0) for each in formats], gated=True)


def test_an_adapter_applies_to_a_gate_and_an_up_matrix_of_different_formats(backend):
    rows, parts = exact_rows(9, 256), [weights(each, 41, 256, 0) for each in (Q3_K, INT6)]
    matmuls = [Matmul(each, rows, parts, gated=True) for each in (backend, ReferenceBackend())]
    for matmul in matmuls:
        matmul.ops.prepare_lora_update(matmul.matrix, 1, [exact_lora_pair(41, 256, rank) for rank in (4, 7)])()
    np.testing.assert_allclose(*(matmul(range(9), [0, 1, 1] * 3) for matmul in matmuls), rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize(("gate", "up"), [(IQ3_S, IQ3_S), (IQ4_XS, Q2_K)], ids=["alike", "different"])
def test_experts(backend, gate, up):
    """The down projection has floats, so that nothing rounds the activations."""

    def layer(ops):
        def expert(seed):
            gate_up = ops.gated_matrix(weights(gate, 21, 256, seed), weights(up, 21, 256, seed + 20))
            biases = (ops.vector(weights(np.float32, 1, size, seed)[0]) for size in (42, 256))
            return Expert(gate_up, ops.matrix([weights(np.float32, 256, 21, seed)]), *biases)

        moe_weights = ops.moe_weights(list(map(expert, range(EXPERTS))), MoeRouting(2), "clamped")
        rows, router = ops.matrix([exact_rows(TOKENS, 256)]), ops.matrix([weights(np.float32, TOKENS, EXPERTS, 0)])
        return lambda context: ops.fused_moe(ops.embed(context, rows), ops.embed(context, router), moe_weights)

    found, expected = (logprobs_of(each, layer(each.ops), 256) for each in (backend, ReferenceBackend()))
    assert_right_and_the_same_in_any_batch(found, expected, 5e-6)


def test_arrays_of_the_wrong_size_are_refused():
    ops, values = CpuBackend(1).ops, random_superblocks(IQ2_S, 8, 1536)
    for change in (
        {"factors": values.factors[:, 1:]},
        {"factors": None},
        {"signs": values.signs[1:]},
        {"signs": None},
        {"codes": values.codes.astype(np.uint8)},
        {"scales": values.scales[:, :2]},  # superblocks of 24 blocks
        {"scales": values.scales[:, :5]},
        {"offsets": values.scales},
    ):
        with pytest.raises(ValueError):
            ops.matrix([replace(values, **change)])
    with pytest.raises(ValueError, match="its shape and its format"):
        ops.prepare_matrix_update(ops.matrix([values]), 0, random_superblocks(IQ2_XS, 8, 1536))()
