"""Quantized matmul and quantization on the device, against their definitions."""

import numpy as np
import pytest
import torch

from headrace.backends.cuda.ops import CudaOps
from headrace.backends.quantized import FLOAT_SCHEMES, INT4, INT5_OFFSET, INT6, SCHEMES, dequantize
from headrace.backends.reference.matrix import quantize
from tests.backends.cuda.rig import device, random_codes


def named(scheme):
    return f"{scheme.name}-{scheme.block}{'-offsets' * scheme.offsets}"


@pytest.fixture(scope="module")
def ops():
    return CudaOps(device(), deterministic=True)


def product(matrix, x, bias=None):
    gpu = device()
    on_device = (
        torch.from_numpy(x).to(gpu.torch_device),
        bias if bias is None else torch.from_numpy(bias).to(gpu.torch_device),
    )
    return matrix.multiply(gpu.spec, *on_device, torch.float32).cpu().numpy()


@pytest.mark.parametrize("scheme", SCHEMES + FLOAT_SCHEMES, ids=named)
def test_every_code_is_kept_compact_read_exactly_and_multiplied(ops, scheme):
    rng, inputs = np.random.default_rng(0), 256 if scheme.block == 128 else 160
    values, x = random_codes(rng, scheme, 70, inputs), rng.normal(size=(3, inputs)).astype(np.float16)
    matrix = ops.matrix([values])
    assert sum(each.nbytes for each in matrix.slabs[0] if each is not None) * 8 == scheme.bits_per_weight * 70 * inputs
    np.testing.assert_array_equal(ops.read_rows(matrix, 0, 2), dequantize(values)[:2])
    expected = x.astype(np.float64) @ dequantize(values).astype(np.float16).T
    np.testing.assert_allclose(product(matrix, x), expected, rtol=0, atol=1e-4)


def test_parts_in_different_storage_share_a_matrix_and_can_be_replaced_and_offloaded(ops):
    rng = np.random.default_rng(0)
    parts = [random_codes(rng, INT6, 5, 32), random_codes(rng, INT6, 3, 32), rng.normal(size=(2, 32)).astype(np.half)]
    parts.append(random_codes(rng, INT5_OFFSET, 7, 32))
    matrix, x, bias = ops.matrix(parts), rng.normal(size=(2, 32)).astype(np.half), rng.normal(size=17).astype("f")
    parts[1] = random_codes(rng, INT6, 3, 32)
    ops.prepare_matrix_update(matrix, 1, parts[1])()
    ops.offload([matrix])()
    np.testing.assert_array_equal(ops.read_rows(matrix, 1, 9), dequantize(parts[1]))
    expected = x.astype(np.float64) @ np.concatenate(list(map(dequantize, parts))).T + bias
    np.testing.assert_allclose(product(matrix, x, bias), expected, rtol=0, atol=1e-2)


def test_every_tile_gives_a_row_the_same_bits(ops):
    rng = np.random.default_rng(0)
    matrix, x = ops.matrix([random_codes(rng, INT4, 40, 288)]), rng.normal(size=(130, 288)).astype(np.float16)
    whole = product(matrix, x)
    assert all(np.array_equal(whole[-count:], product(matrix, x[-count:].copy())) for count in (1, 70))


@pytest.mark.parametrize("scheme", SCHEMES, ids=named)
def test_quantizing_beats_plain_rounding_and_keeps_zeros_and_nans(ops, scheme, monkeypatch):
    monkeypatch.setattr("headrace.backends.cuda.quantization._SLICE_VALUES", 7 * 64)
    values = np.random.default_rng(0).normal(size=(20, 64)).astype(np.float16)
    ours, plain = (np.square(dequantize(how(values, scheme)) - values).mean() for how in (ops.quantize, quantize))
    assert ours < plain * (1.01 if scheme.offsets or scheme.bits == 8 else 0.9)
    values[0], values[1, 0] = 0, np.nan
    found = dequantize(ops.quantize(values, scheme))
    assert not found[0].any() and np.isnan(found[1, 0]) and np.isfinite(found[2:]).all()
