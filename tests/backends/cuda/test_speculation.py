"""Speculative decoding with a draft model on the CUDA backend."""

import pytest

from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.messages import GenerateReq, SubmitReq
from headrace.core.sampling import LogprobOptions, Sampler, StopRule
from headrace.engine.launch import make_loop
from headrace.features.speculative.launch import load_models
from tests.backends.cuda.rig import device, one_warmup_batch
from tests.support.checkpoints import TINY_LLAMA, random_weights, write_checkpoint
from tests.support.speculation import eager_drafting

CONFIG = TINY_LLAMA | {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
SAMPLER = Sampler(0.7, seed=5, frequency_penalty=0.2, logit_bias=((3, 20.0), (4, 20.0), (5, 20.0)))
REQUEST = GenerateReq(0, "r", [3, 4, 5] * 4, SAMPLER, StopRule(9), logprobs=LogprobOptions())


def answer(folder, backend, **flags):
    sizes = {"max_total_tokens": 32, "max_running_requests": 2, "chunked_prefill_size": 12, "dtype": "float32"}
    args, outputs = ModelArgs(model_path=str(folder), skip_tokenizer_init=True, **sizes | flags), []
    model, *drafts = load_models(args, backend)
    loop = make_loop(args, model, lambda update: outputs.extend(update.outputs), drafts)
    loop.handle(SubmitReq([REQUEST]))
    while loop.step():
        pass
    return [scored for output in outputs for scored in output.logprobs], outputs[-1].finish_info.drafts


def test_a_draft_model_changes_no_token(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.backends.cuda.backend.warmup_batches", one_warmup_batch)
    served, draft = (write_checkpoint(tmp_path / str(seed), CONFIG, random_weights(CONFIG, seed)) for seed in (0, 1))
    flags = {"speculative_draft_model_path": str(draft), "speculative_num_draft_tokens": 3}
    with eager_drafting():
        backend = CudaBackend(device(), deterministic=False, graph_limit=2)
        found, drafts = answer(served, backend, speculative_algorithm="STANDALONE", **flags)
    expected, _ = answer(served, ReferenceBackend())
    assert [each.token for each in found] == [each.token for each in expected]
    assert [each.logprob for each in found] == pytest.approx([each.logprob for each in expected], abs=1e-2)
    assert 0 < drafts.accepted < drafts.proposed
