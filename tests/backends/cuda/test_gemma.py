"""Gemma 4's decoder, and bidirectional attention within images, against the reference."""

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.backend import LogitsRequest
from headrace.backends.cuda import CudaBackend
from headrace.backends.ops import HeadShape
from headrace.backends.reference import ReferenceBackend
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler, StopRule
from tests.backends.cpu.rig import Shape, limits_for, make_batch, page_tables, prompt, windowed_shape
from tests.backends.cuda.rig import ColdBackend, device
from tests.backends.cuda.test_engine import LOGPROBS, Engine, assert_same
from tests.support import gemma, vision


@pytest.mark.slow
@pytest.mark.parametrize("form", gemma.FORMS)
def test_an_image_prompt_matches_the_reference(tmp_path, form):
    """The image has more tokens than the sliding window, and decoding replays a graph."""
    folder = gemma.write_multimodal(tmp_path, form, vocab_size=300, tokens=(7, 6, 8))
    mm_item = MultiModalItem(FIRST_PSEUDO_TOKEN, 2, 4, 8, 8, vision.noise(8, 8).tobytes())
    request = ([5, 6, *[7] * 4, 8], Sampler(), StopRule(2), {"logprobs": LOGPROBS, "mm_items": (mm_item,)})
    # Every expert is selected, because rounding the KV to float16 could flip a near tie between router logits.
    overrides = {"sliding_window": 3, "top_k_experts": 7}
    flags = {"skip_tokenizer_init": True, "context_length": 32, "json_model_override_args": overrides}
    backends = CudaBackend(device(), deterministic=False, graph_limit=1), ReferenceBackend()
    found, expected = (Engine(folder, backend, **flags).answers([request]) for backend in backends)
    assert len(expected[0].tokens) == 2
    assert_same(found, expected)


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
            batch.image_lookahead[image.start - start : image.stop - start] = np.arange(len(image))[::-1]
        output = compiled.launch(batch).wait()
    return [each.logprob for each in output.logprobs.values()]


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_image_may_span_several_tiles_and_be_longer_than_the_window(deterministic):
    steps = [(0, 5, []), (5, 100, [range(7, 17), range(20, 95)])]
    found, expected = attended(ColdBackend(deterministic), steps), attended(ReferenceBackend(), steps)
    np.testing.assert_allclose(found, expected, atol=0.03)
    causal = attended(ReferenceBackend(), [(start, count, []) for start, count, _ in steps])
    assert np.abs(np.subtract(causal, expected)).max() > 0.3
