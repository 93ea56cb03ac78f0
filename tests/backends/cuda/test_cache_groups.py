"""A model with several cache groups of different shapes, and a layer that shares KV."""

import numpy as np

from headrace.config.model_args import ModelArgs
from headrace.runner.load import load_model
from tests.backends.cuda.rig import ColdBackend
from tests.support.mixed_groups import expected_logprobs, write_mixed_groups
from tests.support.plans import POOL_TOKENS, generate


def test_a_prompt_and_a_graph_agree_with_dense_attention(tmp_path, monkeypatch):
    monkeypatch.setattr(ColdBackend, "working_memory", lambda *_: 0)
    args = ModelArgs(model_path=write_mixed_groups(tmp_path, monkeypatch), max_total_tokens=POOL_TOKENS)
    backend, prompt = ColdBackend(graph_sizes=[2]), list(range(3, 21))
    scored, sampled = generate(load_model(args, backend), prompt, 2)
    expected = expected_logprobs(prompt + [each.token for each in sampled])
    assert np.abs([each.logprob for each in scored + sampled] - expected).mean() < 2e-3
    assert backend._device.replays == 1
