"""Gemma 4's decoder, and bidirectional attention within images, against the reference."""

import numpy as np
import pytest

from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.core.multimodal import FIRST_PSEUDO_TOKEN, MultiModalItem
from headrace.core.sampling import Sampler, StopRule
from tests.backends.cpu.test_image_attention import attended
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


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_image_may_span_several_tiles_and_be_longer_than_the_window(deterministic):
    steps = [(0, 5, []), (5, 100, [range(7, 17), range(20, 95)])]
    found, expected = attended(ColdBackend(deterministic), steps), attended(ReferenceBackend(), steps)
    np.testing.assert_allclose(found, expected, atol=0.03)
    causal = attended(ReferenceBackend(), [(start, count, []) for start, count, _ in steps])
    assert np.abs(np.subtract(causal, expected)).max() > 0.3
