"""Attention that is bidirectional within images, with and without a sliding window."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import LogitsRequest
from headrace.backends.cpu import CpuBackend
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions
from tests.backends.cpu.rig import Shape, limits_for, make_batch, page_tables, prompt, windowed_shape

# The image is longer than the window, and lies across position 256, where a new block of keys begins. The last step is
# short enough for several threads to split its keys.
STEPS = [(0, 236, []), (236, 30, [range(238, 264)])]


def attended(backend, steps):
    """Runs a full-attention layer and a sliding-window layer, and returns the logprobs of some tokens of the last step.

    A step is `(start, count, images)`, and each image is a range of positions.
    """
    ops, heads, rng = backend.ops, HeadShape(2, 1, 16), np.random.default_rng(0)
    table, qkv = (ops.matrix([rng.normal(0, 0.4, (rows, 32)).astype(np.float16)]) for rows in (Shape.vocabulary, 64))
    rotary = ops.rotary(np.full(8, 0.1, np.float32), 1)
    kv = replace(windowed_shape(2, heads, 20, (1,)), bidirectional_image_layers=frozenset((0, 1)))

    def forward(context):
        x = ops.embed(context, table)
        projected = ops.linear(x, qkv)
        for layer in range(2):
            queries = ops.rope_store(context, projected, layer, heads, rotary)
            x = ops.scale_add(ops.attention(context, queries, layer, heads, 0.25), residual=x)
        return ops.linear(ops.select_logits_rows(context, x), table)

    compiled, tables = backend.compile(forward, kv, limits_for(kv)), np.concatenate([page_tables(1), page_tables(2)])
    for start, count, images in steps:
        asked = [LogitsRequest(row, 5, LogprobOptions()) for row in range(0, count, 9)]
        batch = make_batch([(0, start, prompt(start + count)[start:])], asked, tables)
        batch.image_lookahead = np.zeros(count, np.int32)
        for image in images:
            positions = np.arange(image.start, min(image.stop, start + count))
            batch.image_lookahead[positions - start] = image[-1] - positions
        output = compiled.launch(batch).wait()
    return [each.logprob for each in output.logprobs.values()]


def test_it_agrees_with_the_reference(backend):
    np.testing.assert_allclose(attended(backend, STEPS), attended(ReferenceBackend(), STEPS), atol=0.01)


def test_splitting_the_keys_between_threads_changes_no_bit():
    assert attended(CpuBackend(3), STEPS) == attended(CpuBackend(1), STEPS)


def test_a_lookahead_past_the_end_of_its_sequence_is_refused():
    with pytest.raises(ValueError, match="image lookahead"):
        attended(CpuBackend(1), [(0, 3, [range(1, 4)])])
