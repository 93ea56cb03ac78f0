"""Each instruction set against the NumPy reference."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from headrace.backends.backend import KvShape
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.backends.reference.kv import Kv
from tests.backends.cpu.rig import DTYPES, LIMITS, ONE_HEAD, Shape, logprobs, prompt, toy_model

# No shape uses bfloat16, for which some CPUs round activations.
SHAPES = [
    Shape(HeadShape(1, 1, 2), hidden=3, inner=1, dtype=np.float32),
    Shape(HeadShape(3, 3, 6), dtype=np.float16),
    Shape(HeadShape(14, 2, 20), dtype=np.float32),
    Shape(HeadShape(9, 3, 64), hidden=64, inner=96, dtype=np.float16),
    Shape(HeadShape(5, 1, 80), hidden=129, inner=31, dtype=np.float16),
    Shape(HeadShape(4, 2, 128), hidden=33, inner=257, dtype=np.float16),
]


def prefill_then_decode(backend, shape):
    compiled, long, short = toy_model(backend, shape), prompt(272), prompt(21, seed=1)
    steps = [[(0, 0, long[:270]), (1, 0, short[:20])], [(0, 270, long[270:271])]]
    steps.append([(1, 20, short[20:]), (0, 271, long[271:])])
    return np.concatenate([logprobs(compiled, sequences) for sequences in steps])


@cache
def expected_of(shape):
    """The reference's logprobs, without its rounding of keys and values to float16."""
    with patch.object(Kv, "_rounded", lambda _, heads: heads):
        return prefill_then_decode(ReferenceBackend(), shape)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_model_agrees_with_the_reference(backend, shape):
    error = np.abs(prefill_then_decode(backend, shape) - expected_of(shape))
    # The kernels store KV as int16. A head of size 2 is the most sensitive to that.
    assert error.max() < (1e-2 if shape.heads.size > 2 else 0.03)
    assert np.median(error) < 5e-4


def run_forward(backend, make_forward, tokens, vocabulary, heads=ONE_HEAD):
    compiled = backend.compile(make_forward(backend.ops), KvShape.uniform(1, heads), LIMITS)
    return logprobs(compiled, [(0, 0, tokens)], vocabulary=vocabulary)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (7, 33), (64, 64), (130, 97)])
def test_tied_matmul_agrees_at_every_row_count(backend, dtype, inputs, outputs):
    weights = np.random.default_rng(0).normal(0, inputs**-0.25, (outputs, inputs)).astype(dtype)

    def make_forward(ops):
        table = ops.matrix([weights[:1], weights[1:]])
        return lambda context: ops.linear(ops.select_logits_rows(context, ops.embed(context, table)), table)

    tokens = np.arange(110) % outputs
    expected = run_forward(ReferenceBackend(), make_forward, tokens, outputs)
    for rows in [*range(1, 19), 110]:
        found = run_forward(backend, make_forward, tokens[:rows], outputs)
        np.testing.assert_allclose(found, expected[:rows], atol=2e-5)


def test_silu_is_right_far_from_zero(backend):
    gates = np.array([-1e30, -200, -88, -20, -1, 0, 1e-9, 1, 20, 200], np.float32)[:, None]

    def make_forward(ops):
        table, head = ops.matrix([np.ones((1, 1), np.float32)]), ops.matrix([np.eye(len(gates), dtype=np.float32)])
        gated = ops.gated_matrix(gates, np.ones_like(gates))
        return lambda c: ops.linear(
            ops.gated_linear(ops.select_logits_rows(c, ops.embed(c, table)), gated, "silu"), head
        )

    expected = run_forward(ReferenceBackend(), make_forward, [0], len(gates))
    np.testing.assert_allclose(run_forward(backend, make_forward, [0], len(gates)), expected, atol=3e-5)


def test_weights_may_be_unaligned_strided_or_read_only(backend):
    weights = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + weights.tobytes(), np.float32, offset=1).reshape(9, 5)

    def scores(source):
        def make_forward(ops):
            table, bias = ops.matrix([source]), ops.vector(source[:, 0])
            return lambda context: ops.linear(ops.select_logits_rows(context, ops.embed(context, table)), table, bias)

        return run_forward(backend, make_forward, range(9), 9).tolist()

    assert scores(unaligned) == scores(np.asfortranarray(weights)) == scores(weights)
