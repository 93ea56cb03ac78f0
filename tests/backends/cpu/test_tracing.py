"""Dropping rows early and reusing buffers do not change the result of any forward pass."""

from collections import defaultdict

import numpy as np
import pytest

from headrace import _native as native
from headrace.backends.backend import KvShape
from headrace.backends.cpu import CpuBackend
from headrace.backends.cpu.graph import Node, logits_rows_node, lower, prune_rows
from headrace.backends.reference import ReferenceBackend
from tests.backends.cpu.rig import LIMITS, ONE_HEAD, logprobs


def residual_is_the_input(ops, context, x, weight):
    return ops.select_logits_rows(context, ops.linear(x, weight, residual=x))


def read_again_later(ops, context, x, weight):
    far = ops.linear(ops.linear(ops.linear(x, weight), weight), weight)
    return ops.select_logits_rows(context, ops.linear(x, weight, residual=far))


def rows_selected_twice(ops, context, x, weight):
    return ops.linear(ops.select_logits_rows(context, x), weight, residual=ops.select_logits_rows(context, x))


def work_after_the_result(ops, context, x, weight):
    result = ops.select_logits_rows(context, ops.linear(x, weight))
    ops.linear(ops.linear(result, weight), weight)
    return result


@pytest.mark.parametrize("body", [residual_is_the_input, read_again_later, rows_selected_twice, work_after_the_result])
def test_unusual_passes_agree_with_the_reference(body):
    weights = np.random.default_rng(0).normal(0, 0.15, (40, 40)).astype(np.float32)

    def scores(backend):
        ops = backend.ops
        weight = ops.matrix([weights])
        compiled = backend.compile(
            lambda context: ops.linear(body(ops, context, ops.embed(context, weight), weight), weight),
            KvShape.uniform(1, ONE_HEAD),
            LIMITS,
        )
        return logprobs(compiled, [(0, 0, range(20))], vocabulary=40, read=[3, 19])

    np.testing.assert_allclose(scores(CpuBackend(2)), scores(ReferenceBackend()), atol=1e-5)


def chain(*row_wise):
    """Operations in a row, each of which lowers to its output buffer."""
    nodes = []
    for each in row_wise:
        nodes.append(Node(lambda *buffers: buffers[-1], tuple(nodes[-1:]), 8, native.RowKind.tokens, each))
    return nodes


def test_rows_are_dropped_right_after_the_last_operation_that_needs_them_all():
    nodes = chain(False, True, False, True, True)
    nodes.append(logits_rows_node(nodes[-1]))
    pruned, result = prune_rows(nodes, nodes[-1])
    assert [node.row_kind.name for node in pruned] == ["tokens"] * 3 + ["logits"] * 3
    assert result is pruned[-1]


def test_a_long_chain_needs_two_buffers():
    nodes = chain(*[False] * 30)
    outputs, _ = lower(nodes, nodes[-1], 4, defaultdict(list))
    assert len(set(outputs)) == 2
