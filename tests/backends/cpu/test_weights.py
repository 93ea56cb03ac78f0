"""Matmuls in every weight format, LoRA adapters, and updates to live weights."""

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import KvShape, LogitsRequest
from headrace.backends.ops import LoraWeights
from headrace.backends.quantized import (
    A16_SCHEMES,
    CODE_VALUES,
    FLOAT_SCHEMES,
    FP8,
    INT4,
    INT6,
    INT8,
    MXFP4,
    SCHEMES,
    Quantized,
    dequantize,
)
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from tests.backends.cpu.rig import DTYPES, LIMITS, ONE_HEAD, make_batch

FORMATS = [*DTYPES, *SCHEMES, *A16_SCHEMES, *FLOAT_SCHEMES]
ROW_COUNTS = [*range(1, 19), 150]


def format_name(weight_format):
    return (
        np.dtype(weight_format).name
        if weight_format in DTYPES
        else f"{weight_format.name}{'+' * weight_format.offsets}/{weight_format.block}{'-a16' * weight_format.a16}"
    )


def weights_in(weight_format, outputs, inputs, seed=0):
    """Returns random weights in this format. Quantized ones use every code, including the extremes."""
    rng = np.random.default_rng(seed)
    if weight_format in DTYPES:
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(weight_format)
    codes = rng.integers(1 << weight_format.bits, size=(outputs, inputs), dtype=np.uint8)
    codes[0], codes[-1] = 0, (1 << weight_format.bits) - 1
    scales, offsets = rng.normal(0, inputs**-0.5, (2, outputs, inputs // weight_format.block))
    largest = 1 << weight_format.bits - 1 if weight_format.code == "integer" else CODE_VALUES[weight_format.code].max()
    scales = (scales / largest).astype(np.float32 if weight_format.code == "e4m3" else np.float16)
    return Quantized(weight_format, codes, scales, offsets.astype(np.float16) if weight_format.offsets else None)


def exact_rows(count, inputs):
    """Returns activations that are exact both in bfloat16 and in int8 blocks."""
    rng = np.random.default_rng(1)
    rows = rng.integers(-127, 128, (count, inputs))
    rows[:, ::32] = 127
    rows[0] = -127
    sizes = 2.0 ** rng.integers(-9, -5, (count, -(-inputs // 32)))
    return (rows * np.repeat(sizes, 32, axis=1)[:, :inputs]).astype(np.float32)


class Matmul:
    """Token `t` stands for `rows[t]`, and the logits are that row times the parts."""

    def __init__(self, backend, rows, parts, gated=False):
        ops = self.ops = backend.ops
        columns = sum(part.shape[0] for part in parts)
        self.outputs = columns // 2 if gated else columns
        self.matrix = ops.gated_matrix(*parts) if gated else ops.matrix(parts)
        self.bias = ops.vector(np.linspace(-1, 1, columns, dtype=np.float32))
        table, identity = ops.matrix([rows]), ops.matrix([np.eye(self.outputs, dtype=np.float32)])

        def forward(context):
            x = ops.select_logits_rows(context, ops.embed(context, table))
            if gated:
                return ops.linear(ops.gated_linear(x, self.matrix, "silu", self.bias), identity)
            return ops.linear(x, self.matrix, self.bias)

        self.compiled = backend.compile(forward, KvShape.uniform(1, ONE_HEAD), LIMITS)

    def __call__(self, tokens, slots=None):
        options = LogprobOptions(token_ids=tuple(range(self.outputs)))
        logits_requests = [LogitsRequest(index, Sampler(), options) for index in range(len(tokens))]
        batch = make_batch([(0, 0, [token]) for token in tokens], logits_requests)
        batch.adapters = None if slots is None else np.array(slots, np.int32)
        scores = self.compiled.launch(batch).wait().logprobs
        return np.array([scores[i].asked if i in scores else [np.nan] * self.outputs for i in range(len(tokens))])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("weight_format", FORMATS, ids=format_name)
def test_a_matmul_is_right_and_the_same_at_every_row_count(backend, weight_format, gated):
    inputs = 77 if weight_format in DTYPES else 3 * max(weight_format.block, 32)
    parts = [
        weights_in(weight_format, outputs, inputs, seed)
        for seed, outputs in enumerate((41, 41) if gated else (70, 3, 32))
    ]
    rows = exact_rows(max(ROW_COUNTS), inputs)
    matmul = Matmul(backend, rows, parts, gated)
    found = matmul(range(len(rows)))
    expected = Matmul(ReferenceBackend(), rows, parts, gated)(range(len(rows)))
    np.testing.assert_allclose(found, expected, rtol=5e-6, atol=1e-4)
    for count in ROW_COUNTS:
        assert (matmul(range(count)) == found[:count]).all()


def test_parts_of_a_matrix_may_differ_in_format(backend):
    rows, parts = (
        exact_rows(9, 64),
        [weights_in(weight_format, 19, 64) for weight_format in (INT4, ml_dtypes.bfloat16, INT6)],
    )
    expected = Matmul(ReferenceBackend(), rows, parts)(range(9))
    np.testing.assert_allclose(Matmul(backend, rows, parts)(range(9)), expected, atol=1e-4)


def test_an_outlier_costs_only_its_own_block_precision(backend):
    rows, part = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32), weights_in(INT8, 40, 128)
    rows[:, 0], rows[:, 96:], part.scales[:, 0] = 1e4, 0, 0
    expected = Matmul(ReferenceBackend(), rows, [part])(range(5))
    np.testing.assert_allclose(Matmul(backend, rows, [part])(range(5)), expected, atol=0.03)


@pytest.mark.parametrize("weight_format", [*A16_SCHEMES, MXFP4], ids=format_name)
def test_a16_formats_barely_round_their_activations(backend, weight_format):
    rows, part = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32), weights_in(weight_format, 40, 128)
    expected = Matmul(ReferenceBackend(), rows, [part])(range(5))
    np.testing.assert_allclose(Matmul(backend, rows, [part])(range(5)), expected, atol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("weight_format", [INT8, MXFP4], ids=format_name)
def test_quantizing_activations_hides_no_overflow(backend, weight_format, poison):
    rows = exact_rows(3, 64)
    rows[1, 5] = poison
    found = Matmul(backend, rows, [weights_in(weight_format, 8, 64)])(range(3))
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("weight_format", FORMATS, ids=format_name)
def test_rows_read_back_as_they_were_given(backend, weight_format):
    parts = [weights_in(weight_format, outputs, 256, outputs) for outputs in (5, 37)]
    matrix = backend.ops.matrix(parts)
    np.testing.assert_array_equal(backend.ops.read_rows(matrix, 1, 100), dequantize(parts[1]).astype(np.float32))
    assert backend.ops.read_rows(matrix, 0, 2).shape == (2, 256)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=format_name)
def test_quantizing_is_at_least_as_close_as_plain_rounding(backend, scheme, dtype):
    values = np.random.default_rng(0).standard_t(4, (30, 96)).astype(dtype)
    values[0] = 0

    def error(ops):
        return np.square(dequantize(ops.quantize(values, scheme)) - values.astype(np.float32))

    assert error(backend.ops).mean() <= error(ReferenceBackend().ops).mean() * 1.02
    assert not error(backend.ops)[0].any()


def test_quantizing_weights_keeps_a_nan(backend):
    values = np.ones((2, 32), np.float32)
    values[1, 7] = np.nan
    assert np.isnan(dequantize(backend.ops.quantize(values, INT4))).all(axis=1).tolist() == [False, True]


def lora_pair(outputs, inputs, rank, size=1.0):
    down, up = weights_in(np.float32, rank, inputs, rank), weights_in(np.float32, outputs, rank, outputs)
    return LoraWeights(down * size, up / size, 0.7)


def exact_lora_pair(outputs, inputs, rank, size=1.0):
    """Returns factors that lose nothing in bfloat16, which some CPUs use for an adapter on quantized weights."""
    down = np.eye(inputs, dtype=np.float32)[np.random.default_rng(rank).permutation(inputs)[:rank]]
    up = weights_in(ml_dtypes.bfloat16, outputs, rank, outputs).astype(np.float32)
    return LoraWeights(down * size, up / size, 0.5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("weight_format", [np.float16, INT4], ids=format_name)
def test_adapters_share_a_batch(backend, weight_format, gated):
    rows, parts = exact_rows(60, 64), [weights_in(weight_format, 41, 64, seed) for seed in (0, 1)]
    pair = exact_lora_pair if weight_format is INT4 else lora_pair
    adapters = {1: [pair(41, 64, 16), pair(41, 64, 3, size=2.0**20)], 7: [None, pair(41, 64, 40)]}
    matmul, oracle = Matmul(backend, rows, parts, gated), Matmul(ReferenceBackend(), rows, parts, gated)
    plain = matmul(range(60))
    for each in (matmul, oracle):
        for slot, pairs in adapters.items():
            each.ops.prepare_lora_update(each.matrix, slot, pairs)()
    slots = np.random.default_rng(0).choice([0, 1, 2, 7], 60)
    found = matmul(range(60), slots)
    np.testing.assert_allclose(found, oracle(range(60), slots), atol=1e-4 if weight_format is INT4 else 0.01)
    assert (found == plain).all(axis=1).tolist() == [slot not in adapters for slot in slots]
    assert all((matmul([token], [slot]) == found[token]).all() for token, slot in enumerate(slots))
    matmul.ops.prepare_lora_update(matmul.matrix, 7, [None, None])()
    assert (matmul(range(60), [7] * 60) == plain).all()


@pytest.mark.parametrize("weight_format", [np.float16, INT6], ids=format_name)
def test_a_matrix_update_shows_only_once_it_is_called(backend, weight_format):
    rows, (first, old, new) = exact_rows(3, 64), (weights_in(weight_format, 21, 64, seed) for seed in range(3))
    matmul = Matmul(backend, rows, [first, old])
    before, change = matmul(range(3)), backend.ops.prepare_matrix_update(matmul.matrix, 1, new)
    assert (matmul(range(3)) == before).all()
    change()
    assert (matmul(range(3)) == Matmul(backend, rows, [first, new])(range(3))).all()


def test_offloaded_weights_are_refused_until_they_are_restored(backend):
    matmul = Matmul(backend, exact_rows(3, 256), [weights_in(INT4, 200, 256)])
    before, restore = matmul(range(3)), backend.ops.offload([matmul.matrix, matmul.matrix])
    with pytest.raises(ValueError, match="released"):
        matmul(range(3))
    restore()
    assert (matmul(range(3)) == before).all()


def test_changes_of_the_wrong_shape_are_refused(backend):
    ops, part = backend.ops, weights_in(INT4, 8, 64)
    matrix, vector = ops.matrix([part]), ops.vector(np.zeros(4, np.float32))
    for attempt in (
        lambda: ops.prepare_matrix_update(matrix, 0, weights_in(INT8, 8, 64))(),
        lambda: ops.prepare_matrix_update(matrix, 0, weights_in(INT4, 9, 64))(),
        lambda: ops.prepare_matrix_update(matrix, 1, part)(),
        lambda: ops.prepare_vector_update(vector, 2, np.zeros(3, np.float32))(),
        lambda: ops.prepare_lora_update(matrix, 1, [lora_pair(9, 64, 2)])(),
        lambda: ops.matrix([replace(part, scales=part.scales[1:])]),
        lambda: ops.matrix([replace(weights_in(FP8, 8, 128), scales=np.ones((8, 1), np.float16))]),
        lambda: ops.quantize(np.zeros((2, 128), np.float32), FP8),
        lambda: ops.quantize(np.zeros((2, 48), np.float32), INT6),
    ):
        with pytest.raises(ValueError):
            attempt()
