"""Sliding-window models as target and as draft. The draft model keeps KV for the whole text either way."""

import numpy as np
import pytest

from headrace import Engine
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.speculation import eager_drafting

PROMPTS = np.random.default_rng(0).integers(3, 64, (3, 70)).tolist()
LIMITS = {"max_total_tokens": 512, "swa_full_tokens_ratio": 0.2, "chunked_prefill_size": 24}


def answers(model, **flags):
    sampling = {"temperature": 0, "max_new_tokens": 80, "ignore_eos": True}
    with eager_drafting(), Engine(model_path=model, skip_tokenizer_init=True, threads=1, **flags) as engine:
        replies = engine.generate(input_ids=PROMPTS, sampling_params=sampling, return_logprob=True)
    metas = [reply["meta_info"] for reply in replies]
    return [meta["output_token_logprobs"] for meta in metas], metas


@pytest.mark.parametrize(("served", "draft"), [("gemma3", "gemma3"), ("mistral", "llama"), ("llama", "mistral")])
def test_draft_tokens_change_no_answer(tmp_path, served, draft):
    for family in (served, draft):
        config = TINY_LLAMA | {"vocab_size": 64} | FAMILIES.get(family, {})
        write_checkpoint(tmp_path / family, config, random_weights(config))
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tmp_path / draft}
    speculated, metas = answers(tmp_path / served, **LIMITS, **drafting)
    assert speculated == answers(tmp_path / served)[0]
    assert all(meta["spec_num_proposed_drafts"] for meta in metas)
    assert served != draft or [meta["spec_accept_rate"] for meta in metas] == [1.0] * 3
