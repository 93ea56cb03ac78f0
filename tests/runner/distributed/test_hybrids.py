"""Tensor parallelism for the recurrent hybrid families."""

import numpy as np
import pytest

from headrace.backends.reference import ReferenceBackend
from tests.features.weight_update import rig
from tests.runner.distributed.rig import PROMPT, run_logprobs, tensor_parallel
from tests.runner.distributed.test_families import difference
from tests.support.adapters import Adapted, set_slot, write_adapter
from tests.support.hybrids import write_hybrid, write_quantized_hybrid
from tests.support.plans import POOL_TOKENS, generate, load


def one_rank(folder, backend="cpu"):
    return load(folder, backend, threads=1, skip_tokenizer_init=True)[0]


# Granite has one group of Mamba2 heads, so each of its ranks runs whole recurrent layers.
@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "nemotron_h_moe", "granite_hybrid_moe"])
def test_the_answer_and_the_state_match_one_rank_before_and_after_an_update(tmp_path, family):
    old, new = (write_hybrid(tmp_path / str(seed), family, seed, torch_dtype="float16") for seed in (0, 1))
    before, after = one_rank(old), one_rank(new)
    with tensor_parallel(old, 2) as ranks:
        assert difference(ranks.model, before) < 1e-3
        gathered, whole = (model.pools[-1].read([0], 1).view(np.float32) for model in (ranks.model, before))
        assert np.abs(whole).max() > 0.1
        np.testing.assert_allclose(gathered, whole, atol=0.01)
        ranks.model.pools[-1].write([1], whole.view(np.uint8))
        assert np.array_equal(ranks.model.pools[-1].read([1], 1), whole.view(np.uint8))

        for name, parameter in after.weights.parameters.items():
            is_vector = len(parameter.shape) == 1
            values = parameter.values if is_vector else parameter.read_rows(after.ops, parameter.shape[0])
            ranks.model.weights.parameters[name].prepare_update(ranks.model.ops, name, values)()
        assert difference(ranks.model, after) < 1e-3
        assert ranks.model.fingerprint() == after.fingerprint()


def test_the_answer_is_the_same_cached_batched_and_speculated(tmp_path, monkeypatch):
    folder, flags = write_hybrid(tmp_path, "qwen3_5"), {"speculative_algorithm": "NGRAM", "chunked_prefill_size": 16}
    # The follower has the smaller pools, so rank 0's scheduler must keep to those.
    with tensor_parallel(folder, 2, others={"max_total_tokens": POOL_TOKENS}, max_total_tokens=4096, **flags) as ranks:
        assert ranks.model.info.limits == ranks.shards[0].info.limits
        prompts = [PROMPT, PROMPT[:37] + PROMPT[:9]]
        expected = [generate(ranks.model, prompt, 20, 16, 1000 + i)[1] for i, prompt in enumerate(prompts)]
        monkeypatch.setattr(rig, "load_models", lambda *_: [ranks.model])
        engine = rig.Engine(None, model_path=str(folder), **flags)
        for _ in range(2):
            answers = [engine.finish(serial) for serial in [engine.submit(prompt, 20) for prompt in prompts]]
            assert [answer.logprobs for answer in answers] == expected
        assert all(answer.cached for answer in answers)


def test_an_adapter_on_a_quantized_checkpoint(tmp_path):
    quantized, plain = write_quantized_hybrid(tmp_path, "fp8-block", "qwen3_5_moe")
    targets = ["q_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "shared_expert.down_proj"]
    adapter, whole = write_adapter(tmp_path / "adapter", plain, targets), one_rank(quantized, "reference")
    with tensor_parallel(quantized, 2, backend=ReferenceBackend) as ranks:
        for model in (ranks.model, whole):
            set_slot(model, 1, adapter)
        adapted = run_logprobs(Adapted(whole, 1))
        assert np.abs(run_logprobs(Adapted(ranks.model, 1)) - adapted).mean() < 4e-3
        assert np.abs(run_logprobs(whole) - adapted).mean() > 0.03
        assert ranks.shards[0].weights.parameters["model.layers.0.linear_attn.out_proj.weight"].storage.scheme
