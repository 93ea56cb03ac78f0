"""The elementwise operations and column copies, on each instruction set, against the reference."""

from typing import get_args

import numpy as np
import pytest

from headrace.backends.backend import InputEmbeddings, KvShape
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import UngatedActivation
from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.rig import LIMITS, ONE_HEAD, make_batch

ROWS, WIDTH = 19, 37


def operations(ops):
    """Returns functions of two tensors, which together use every form of every elementwise operation."""
    per_column, single, bounds = (
        ops.vector(np.array(values, np.float32)) for values in (np.linspace(-2, 2, WIDTH), [0.3], [-1.5, 2.5])
    )
    return [
        lambda x, y: ops.concat_columns([ops.slice_columns(y, 30, 7), x, ops.slice_columns(y, 0, 1)]),
        lambda x, y: ops.scale_add(x, 0.7),
        lambda x, y: ops.scale_add(x, residual=y),
        lambda x, y: ops.scale_add(ops.scale_add(x, per_column, y), single, y),
        lambda x, y: ops.clamp(x, bounds),
        lambda x, y: ops.apply_gate(x, ops.slice_columns(y, 5, 1), "sigmoid"),
        lambda x, y: ops.scale_add(ops.apply_gate(x, y, "identity"), residual=x),
        *(lambda x, y, name=name: ops.activate(x, name) for name in ("sigmoid", "silu", "relu2")),
        *(lambda x, y, name=name: ops.apply_gate(x, y, name) for name in get_args(UngatedActivation)),
    ]


def results(backend, functions=None, rows=ROWS):
    """Runs each function as an encoder stage, on inputs that include a NaN in each tensor."""
    ops, values = backend.ops, np.random.default_rng(0).normal(0, 3, (rows, 2 * WIDTH)).astype(np.float32)
    values[0, 3] = values[1, WIDTH + 5] = np.nan

    def stage(function):
        def forward(context):
            both = ops.input_embeddings(context, 2 * WIDTH)
            return function(ops.slice_columns(both, 0, WIDTH), ops.slice_columns(both, WIDTH, WIDTH))

        return forward

    stages = list(map(stage, functions or operations(ops)))
    encoder, batch = (
        backend.compile_encoder(stages, KvShape.uniform(1, ONE_HEAD), LIMITS),
        make_batch([(0, 0, [0] * rows)], []),
    )
    batch.input_embeddings = InputEmbeddings(np.arange(rows, dtype=np.int32), values)
    return [encoder.run(index, batch) for index in range(len(stages))]


def test_each_operation_agrees_with_the_reference(backend):
    for found, expected in zip(results(backend), results(ReferenceBackend()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ops, x: ops.slice_columns(x, 31, 7), "out of range"),
        (lambda ops, x: ops.slice_columns(x, -1, 7), "out of range"),
        (lambda ops, x: ops.apply_gate(x, ops.slice_columns(x, 0, 2), "silu"), "width"),
        (lambda ops, x: ops.scale_add(x, residual=ops.slice_columns(x, 0, 2)), "width"),
        (lambda ops, x: ops.scale_add(x, ops.vector(np.ones(2, np.float32))), "size"),
        (lambda ops, x: ops.clamp(x, ops.vector(np.ones(1, np.float32))), "size"),
    ],
)
def test_operands_that_do_not_fit_are_refused(misuse, message):
    backend = CpuBackend(1)
    with pytest.raises(ValueError, match=message):
        results(backend, [lambda x, y: misuse(backend.ops, x)])
