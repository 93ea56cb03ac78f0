"""Matmuls in every weight format, adapters, and changes to live weights."""

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import KvShape, LogitsRequest
from headrace.backends.ops import LoraWeights
from headrace.backends.quantized import (
    CODE_VALUES,
    FINE_SCHEMES,
    FLOAT_SCHEMES,
    FP8,
    INT4,
    INT6,
    INT8,
    MXFP4,
    SCHEMES,
    Quantized,
    dense,
)
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from tests.backends.cpu.rig import DTYPES, LIMITS, ONE_HEAD, make_batch

FORMS = [*DTYPES, *SCHEMES, *FINE_SCHEMES, *FLOAT_SCHEMES]
ROW_COUNTS = [*range(1, 19), 150]


def form_name(form):
    return (
        np.dtype(form).name if form in DTYPES else f"{form.name}{'+' * form.offsets}/{form.block}{'-fine' * form.fine}"
    )


def weights_in(form, outputs, inputs, seed=0):
    """Quantised ones use every code, the extremes included."""
    rng = np.random.default_rng(seed)
    if form in DTYPES:
        return rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(form)
    codes = rng.integers(1 << form.bits, size=(outputs, inputs), dtype=np.uint8)
    codes[0], codes[-1] = 0, (1 << form.bits) - 1
    scales, offsets = rng.normal(0, inputs**-0.5, (2, outputs, inputs // form.block))
    largest = 1 << form.bits - 1 if form.code == "integer" else CODE_VALUES[form.code].max()
    scales = (scales / largest).astype(np.float32 if form.code == "e4m3" else np.float16)
    return Quantized(form, codes, scales, offsets.astype(np.float16) if form.offsets else None)


def exact_rows(count, inputs):
    """Activations that neither bfloat16 nor a block of bytes would round."""
    rng = np.random.default_rng(1)
    rows = rng.integers(-127, 128, (count, inputs))
    rows[:, ::32] = 127
    rows[0] = -127
    sizes = 2.0 ** rng.integers(-9, -5, (count, -(-inputs // 32)))
    return (rows * np.repeat(sizes, 32, axis=1)[:, :inputs]).astype(np.float32)


class Product:
    """Token `t` stands for `rows[t]`, and the logits are that row times the parts."""

    def __init__(self, backend, rows, parts, gated=False):
        ops = self.ops = backend.ops
        columns = sum(part.shape[0] for part in parts)
        self.outputs = columns // 2 if gated else columns
        self.matrix = ops.gated_matrix(*parts) if gated else ops.matrix(parts)
        self.bias = ops.vector(np.linspace(-1, 1, columns, dtype=np.float32))
        table, identity = ops.matrix([rows]), ops.matrix([np.eye(self.outputs, dtype=np.float32)])

        def forward(context):
            x = ops.readout_rows(context, ops.embed(context, table))
            if gated:
                return ops.linear(ops.gated_linear(x, self.matrix, "silu", self.bias), identity)
            return ops.linear(x, self.matrix, self.bias)

        self.program = backend.compile(forward, KvShape(1, ONE_HEAD), LIMITS)

    def __call__(self, tokens, slots=None):
        options = LogprobOptions(token_ids=tuple(range(self.outputs)))
        logits_requests = [LogitsRequest(index, Sampler(), options) for index in range(len(tokens))]
        batch = make_batch([(0, 0, [token]) for token in tokens], logits_requests)
        batch.adapters = None if slots is None else np.array(slots, np.int32)
        scores = self.program.launch(batch).wait().logprobs
        return np.array([scores[i].asked if i in scores else [np.nan] * self.outputs for i in range(len(tokens))])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=form_name)
def test_a_product_is_right_and_the_same_at_every_row_count(backend, form, gated):
    inputs = 77 if form in DTYPES else 3 * max(form.block, 32)
    parts = [weights_in(form, outputs, inputs, seed) for seed, outputs in enumerate((41, 41) if gated else (70, 3, 32))]
    rows = exact_rows(max(ROW_COUNTS), inputs)
    product = Product(backend, rows, parts, gated)
    found = product(range(len(rows)))
    expected = Product(ReferenceBackend(), rows, parts, gated)(range(len(rows)))
    np.testing.assert_allclose(found, expected, rtol=5e-6, atol=1e-4)
    for count in ROW_COUNTS:
        assert (product(range(count)) == found[:count]).all()


def test_parts_of_a_matrix_may_differ_in_form(backend):
    rows, parts = exact_rows(9, 64), [weights_in(form, 19, 64) for form in (INT4, ml_dtypes.bfloat16, INT6)]
    expected = Product(ReferenceBackend(), rows, parts)(range(9))
    np.testing.assert_allclose(Product(backend, rows, parts)(range(9)), expected, atol=1e-4)


def test_an_outlier_costs_only_its_own_block_precision(backend):
    rows, part = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32), weights_in(INT8, 40, 128)
    rows[:, 0], rows[:, 96:], part.scales[:, 0] = 1e4, 0, 0
    expected = Product(ReferenceBackend(), rows, [part])(range(5))
    np.testing.assert_allclose(Product(backend, rows, [part])(range(5)), expected, atol=0.03)


@pytest.mark.parametrize("form", [*FINE_SCHEMES, MXFP4], ids=form_name)
def test_published_formats_barely_round_their_activations(backend, form):
    rows, part = np.random.default_rng(0).normal(size=(5, 128)).astype(np.float32), weights_in(form, 40, 128)
    expected = Product(ReferenceBackend(), rows, [part])(range(5))
    np.testing.assert_allclose(Product(backend, rows, [part])(range(5)), expected, atol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("form", [INT8, MXFP4], ids=form_name)
def test_quantising_activations_hides_no_overflow(backend, form, poison):
    rows = exact_rows(3, 64)
    rows[1, 5] = poison
    found = Product(backend, rows, [weights_in(form, 8, 64)])(range(3))
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("form", FORMS, ids=form_name)
def test_rows_read_back_as_they_were_given(backend, form):
    parts = [weights_in(form, outputs, 256, outputs) for outputs in (5, 37)]
    matrix = backend.ops.matrix(parts)
    np.testing.assert_array_equal(backend.ops.read_rows(matrix, 1, 100), dense(parts[1]).astype(np.float32))
    assert backend.ops.read_rows(matrix, 0, 2).shape == (2, 256)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=form_name)
def test_quantising_is_at_least_as_close_as_plain_rounding(backend, scheme, dtype):
    values = np.random.default_rng(0).standard_t(4, (30, 96)).astype(dtype)
    values[0] = 0

    def error(ops):
        return np.square(dense(ops.quantize(values, scheme)) - values.astype(np.float32))

    assert error(backend.ops).mean() <= error(ReferenceBackend().ops).mean() * 1.02
    assert not error(backend.ops)[0].any()


def test_quantising_weights_keeps_a_nan(backend):
    values = np.ones((2, 32), np.float32)
    values[1, 7] = np.nan
    assert np.isnan(dense(backend.ops.quantize(values, INT4))).all(axis=1).tolist() == [False, True]


def low_rank(outputs, inputs, rank, size=1.0):
    down, up = weights_in(np.float32, rank, inputs, rank), weights_in(np.float32, outputs, rank, outputs)
    return LoraWeights(down * size, up / size, 0.7)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", [np.float16, INT4], ids=form_name)
def test_adapters_share_a_batch(backend, form, gated):
    rows, parts = exact_rows(60, 64), [weights_in(form, 41, 64, seed) for seed in (0, 1)]
    adapters = {1: [low_rank(41, 64, 16), low_rank(41, 64, 3, size=1e6)], 7: [None, low_rank(41, 64, 40)]}
    product, oracle = Product(backend, rows, parts, gated), Product(ReferenceBackend(), rows, parts, gated)
    plain = product(range(60))
    for each in (product, oracle):
        for slot, pairs in adapters.items():
            each.ops.adaptation(each.matrix, slot, pairs)()
    slots = np.random.default_rng(0).choice([0, 1, 2, 7], 60)
    found = product(range(60), slots)
    np.testing.assert_allclose(found, oracle(range(60), slots), atol=0.1 if form is INT4 else 0.01)
    assert (found == plain).all(axis=1).tolist() == [slot not in adapters for slot in slots]
    assert all((product([token], [slot]) == found[token]).all() for token, slot in enumerate(slots))
    product.ops.adaptation(product.matrix, 7, [None, None])()
    assert (product(range(60), [7] * 60) == plain).all()


@pytest.mark.parametrize("form", [np.float16, INT6], ids=form_name)
def test_a_replacement_shows_only_once_it_is_called(backend, form):
    rows, (first, old, new) = exact_rows(3, 64), (weights_in(form, 21, 64, seed) for seed in range(3))
    product = Product(backend, rows, [first, old])
    before, change = product(range(3)), backend.ops.replacement(product.matrix, 1, new)
    assert (product(range(3)) == before).all()
    change()
    assert (product(range(3)) == Product(backend, rows, [first, new])(range(3))).all()


def test_stowed_weights_are_refused_until_they_come_back_whole(backend):
    product = Product(backend, exact_rows(3, 256), [weights_in(INT4, 200, 256)])
    before, restore = product(range(3)), backend.ops.stow([product.matrix, product.matrix])
    with pytest.raises(ValueError, match="released"):
        product(range(3))
    restore()
    assert (product(range(3)) == before).all()


def test_changes_of_the_wrong_shape_are_refused(backend):
    ops, part = backend.ops, weights_in(INT4, 8, 64)
    matrix, vector = ops.matrix([part]), ops.vector(np.zeros(4, np.float32))
    for attempt in (
        lambda: ops.replacement(matrix, 0, weights_in(INT8, 8, 64))(),
        lambda: ops.replacement(matrix, 0, weights_in(INT4, 9, 64))(),
        lambda: ops.replacement(matrix, 1, part)(),
        lambda: ops.assignment(vector, 2, np.zeros(3, np.float32))(),
        lambda: ops.adaptation(matrix, 1, [low_rank(9, 64, 2)])(),
        lambda: ops.matrix([replace(part, scales=part.scales[1:])]),
        lambda: ops.matrix([replace(weights_in(FP8, 8, 128), scales=np.ones((8, 1), np.float16))]),
        lambda: ops.quantize(np.zeros((2, 128), np.float32), FP8),
        lambda: ops.quantize(np.zeros((2, 48), np.float32), INT6),
    ):
        with pytest.raises(ValueError):
            attempt()
