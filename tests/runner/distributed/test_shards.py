"""A tensor-parallel model, compared with the same model on one rank."""

from queue import SimpleQueue

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import DraftToken, ScheduledRequest
from headrace.runner.distributed.failure_monitor import RankLost
from tests.models.gguf.samples import sample
from tests.runner.distributed.rig import CONFIG, PROMPT, run_logprobs, tensor_parallel
from tests.support.adapters import Adapted, set_slot, write_adapter
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.plans import load, run

ROUNDING = 2e-3


def one_rank(model, backend="cpu", **flags):
    return load(model, backend, threads=1, skip_tokenizer_init=True, **flags)[0]


@pytest.fixture(scope="module")
def unsharded(folders):
    return one_rank(folders[0])


@pytest.fixture(scope="module", params=[2, 3, 5])
def ranks(request, folders):
    """Five ranks are more than there are KV heads."""
    with tensor_parallel(folders[0], request.param) as ranks:
        yield ranks


def test_the_answer_matches_one_rank_within_rounding(ranks, unsharded):
    np.testing.assert_allclose(run_logprobs(ranks.model), run_logprobs(unsharded), atol=ROUNDING)


@pytest.mark.parametrize("chunk", [1, 7, 45])
def test_the_order_of_a_sum_does_not_depend_on_the_batch(ranks, chunk):
    assert np.array_equal(run_logprobs(ranks.model, chunk), run_logprobs(ranks.model))


def test_a_rank_holds_only_its_shard(ranks, unsharded):
    def layers(model):
        return sum(
            parameter.nbytes for name, parameter in model.weights.parameters.items() if name.endswith("_proj.weight")
        )

    for shard in ranks.shards:
        assert layers(shard) < layers(unsharded) * 1.3 / (len(ranks.shards) + 1)
        assert shard.weights.parameters["lm_head.weight"].shape == (64, 64)


def test_an_adapter(ranks, unsharded, folders, tmp_path):
    path = write_adapter(tmp_path, folders[0])
    for model in ranks.model, unsharded:
        set_slot(model, 1, path)
    np.testing.assert_allclose(run_logprobs(Adapted(ranks.model, 1)), run_logprobs(Adapted(unsharded, 1)), atol=0.01)
    assert np.abs(run_logprobs(Adapted(ranks.model, 1)) - run_logprobs(ranks.model)).max() > 0.3
    set_slot(ranks.model, 1)
    assert np.array_equal(run_logprobs(Adapted(ranks.model, 1)), run_logprobs(ranks.model))


@pytest.mark.parametrize("rows", [1, 40, 1000])
def test_weights_read_back_whole(ranks, unsharded, rows):
    assert ranks.model.fingerprint() == unsharded.fingerprint()
    for name, parameter in unsharded.weights.parameters.items():
        gathered = ranks.model.weights.parameters[name]
        assert gathered.shape == parameter.shape
        if len(parameter.shape) == 1:
            assert np.array_equal(gathered.values, parameter.values)
        else:
            read = ranks.model.ops.read_rows(gathered.matrix, gathered.part, rows)
            assert np.array_equal(read, unsharded.ops.read_rows(parameter.matrix, parameter.part, rows))


def test_pages_move_between_any_numbers_of_ranks(ranks, unsharded):
    def next_logprobs(model, allocation, pages):
        scheduled_req = ScheduledRequest(
            1, allocation, len(PROMPT), [7], (pages,), Sampler(), LogprobOptions(token_ids=tuple(range(50)))
        )
        return np.array(run(model, scheduled_req).logprobs[0][0].asked)

    assert ranks.model.pools[0].layout == unsharded.pools[0].layout
    here, there = [3, 1, 4], [15, 9, 26]
    for allocation, (source, target) in enumerate(
        [(unsharded, ranks.model), (ranks.model, unsharded), (ranks.model,) * 2], 10**6
    ):
        run(source, ScheduledRequest(1, allocation, 0, PROMPT, (here,), None))
        target.pools[0].write(there, source.pools[0].read(here, len(PROMPT)))
        moved, stayed = next_logprobs(target, -allocation, there), next_logprobs(source, allocation, here)
        np.testing.assert_allclose(moved, stayed, rtol=0, atol=0 if source is target else ROUNDING)


def test_draft_tokens_and_the_pages_that_were_lent_for_them(ranks):
    def sample_step(allocation, start, tokens, pages, draft_tokens=()):
        scheduled_req = ScheduledRequest(2, allocation, start, tokens, (pages,), Sampler(), LogprobOptions())
        return run(
            ranks.model, replace(scheduled_req, draft_tokens=[DraftToken(token, None) for token in draft_tokens])
        ).logprobs[0]

    plain = sample_step(-1, 0, PROMPT[:15], [5])
    for position in range(15, 19):
        plain += sample_step(-1, position, [plain[-1].token], [5, 6])
    tokens = [each.token for each in plain]
    speculated = sample_step(-2, 0, PROMPT[:15], [7, 8], [tokens[0], tokens[1] + 1, 9])
    speculated += sample_step(-2, 16, [tokens[1]], [7, 9], tokens[2:4])
    run(ranks.model, ScheduledRequest(3, -3, 0, PROMPT[:16], ([8],), None))
    assert speculated == plain
    assert sample_step(-2, 18, [tokens[3]], [7, 9]) == plain[4:]


@pytest.mark.parametrize(
    "flags", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}, {"load_format": "dummy"}]
)
def test_other_forms_of_weights_and_kv(folders, flags):
    with tensor_parallel(folders[0], 2, **flags) as ranks:
        np.testing.assert_allclose(run_logprobs(ranks.model), run_logprobs(one_rank(folders[0], **flags)), atol=0.08)
        assert np.array_equal(run_logprobs(ranks.model, 7), run_logprobs(ranks.model))


@pytest.mark.parametrize("name", ["biased-llama", "wide-llama", "qwen3"])
def test_gguf(name):
    """On the reference backend, which rounds no activation. Some of these shards end inside a block."""
    flags = {"dtype": "float32", "max_running_requests": 4}
    with tensor_parallel(sample(name), 2, ReferenceBackend, **flags) as ranks:
        np.testing.assert_allclose(
            run_logprobs(ranks.model), run_logprobs(one_rank(sample(name), "reference", **flags)), atol=0.01
        )
    with tensor_parallel(sample(name), 2) as ranks:
        np.testing.assert_allclose(run_logprobs(ranks.model), run_logprobs(one_rank(sample(name))), atol=0.15)


def test_tied_embeddings_head_norms_and_bfloat16(tmp_path):
    config = CONFIG | {"model_type": "qwen3", "mlp_bias": False, "tie_word_embeddings": True, "torch_dtype": "bfloat16"}
    folder = write_checkpoint(tmp_path, config | {"architectures": ["Qwen3ForCausalLM"]}, random_weights(config), 3)
    with tensor_parallel(folder, 2) as ranks:
        np.testing.assert_allclose(run_logprobs(ranks.model), run_logprobs(one_rank(folder)), atol=0.05)


def test_a_decoder_embeds(folders):
    def embedding(model):
        return np.frombuffer(
            run(model, ScheduledRequest(0, 0, 0, PROMPT, ([0, 1, 2],), None)).embeddings[0], np.float32
        )

    with tensor_parallel(folders[0], 2, is_embedding=True) as ranks:
        expected = embedding(one_rank(folders[0], is_embedding=True))
        np.testing.assert_allclose(embedding(ranks.model), expected, atol=ROUNDING)


def test_all_ranks_take_the_smallest_kv_pool(folders):
    with tensor_parallel(folders[0], 2, others={"max_total_tokens": 160}) as ranks:
        assert ranks.model.info.limits == ranks.shards[0].info.limits
        assert ranks.model.info.limits.max_total_tokens == 160


def test_every_rank_says_how_the_launches_disagree(folders):
    for others, cause in [
        ({"quantization": "int8"}, "--quantization is int8 on rank 1, but None on rank 0"),
        ({"model_path": str(folders[1])}, "the digest of the model's weights"),
    ]:
        causes = SimpleQueue()
        with pytest.raises(RankLost, match=cause), tensor_parallel(folders[0], 2, others=others, causes=causes):
            pass
        assert cause in causes.get()


def test_a_step_that_fails_on_one_rank_stops_them_all(folders, monkeypatch):
    causes = SimpleQueue()
    with tensor_parallel(folders[0], 2, causes=causes) as ranks:
        monkeypatch.setattr(ranks.model._local, "launch", lambda _: 1 / 0)
        with pytest.raises(RankLost):
            run_logprobs(ranks.model)
        assert [causes.get(timeout=60) for _ in range(2)] == [
            "rank 0 failed: ZeroDivisionError('division by zero')"
        ] * 2
