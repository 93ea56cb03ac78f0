"""A model over several ranks, beside the same model on one."""

from queue import SimpleQueue

import numpy as np
import pytest
from msgspec.structs import replace

from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import DraftToken, ScheduledRequest
from headrace.runner.distributed.failure_monitor import RankLost
from tests.models.gguf.samples import sample
from tests.runner.distributed.rig import CONFIG, PROMPT, scores, spread
from tests.support.adapters import Adapted, set_slot, write_adapter
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.plans import load, run

ROUNDING = 2e-3


def one_rank(model, backend="cpu", **flags):
    return load(model, backend, threads=1, skip_tokenizer_init=True, **flags)[0]


@pytest.fixture(scope="module")
def whole(folders):
    return one_rank(folders[0])


@pytest.fixture(scope="module", params=[2, 3, 5])
def ranks(request, folders):
    """Five ranks are more than there are KV heads."""
    with spread(folders[0], request.param) as ranks:
        yield ranks


def test_the_answer_is_one_ranks_within_rounding(ranks, whole):
    np.testing.assert_allclose(scores(ranks.model), scores(whole), atol=ROUNDING)


@pytest.mark.parametrize("chunk", [1, 7, 45])
def test_the_order_of_a_sum_does_not_depend_on_the_batch(ranks, chunk):
    assert np.array_equal(scores(ranks.model, chunk), scores(ranks.model))


def test_a_rank_holds_only_its_shard(ranks, whole):
    def layers(model):
        return sum(held.nbytes for name, held in model.weights.held.items() if name.endswith("_proj.weight"))

    for shard in ranks.shards:
        assert layers(shard) < layers(whole) * 1.3 / (len(ranks.shards) + 1)
        assert shard.weights.held["lm_head.weight"].shape == (64, 64)


def test_an_adapter(ranks, whole, folders, tmp_path):
    path = write_adapter(tmp_path, folders[0])
    for model in ranks.model, whole:
        set_slot(model, 1, path)
    np.testing.assert_allclose(scores(Adapted(ranks.model, 1)), scores(Adapted(whole, 1)), atol=0.01)
    assert np.abs(scores(Adapted(ranks.model, 1)) - scores(ranks.model)).max() > 0.3
    set_slot(ranks.model, 1)
    assert np.array_equal(scores(Adapted(ranks.model, 1)), scores(ranks.model))


@pytest.mark.parametrize("rows", [1, 40, 1000])
def test_weights_read_back_whole(ranks, whole, rows):
    assert ranks.model.fingerprint() == whole.fingerprint()
    for name, held in whole.weights.held.items():
        spread_out = ranks.model.weights.held[name]
        assert spread_out.shape == held.shape
        if len(held.shape) == 1:
            assert np.array_equal(spread_out.values, held.values)
        else:
            read = ranks.model.ops.read_rows(spread_out.matrix, spread_out.part, rows)
            assert np.array_equal(read, whole.ops.read_rows(held.matrix, held.part, rows))


def test_pages_move_between_any_numbers_of_ranks(ranks, whole):
    def next_scores(model, allocation, pages):
        scheduled_req = ScheduledRequest(
            1, allocation, len(PROMPT), [7], (pages,), Sampler(), LogprobOptions(token_ids=tuple(range(50)))
        )
        return np.array(run(model, scheduled_req).logprobs[0][0].asked)

    assert ranks.model.pools[0].layout == whole.pools[0].layout
    here, there = [3, 1, 4], [15, 9, 26]
    for allocation, (source, target) in enumerate(
        [(whole, ranks.model), (ranks.model, whole), (ranks.model,) * 2], 10**6
    ):
        run(source, ScheduledRequest(1, allocation, 0, PROMPT, (here,), None))
        target.pools[0].write(there, source.pools[0].read(here, len(PROMPT)))
        moved, stayed = next_scores(target, -allocation, there), next_scores(source, allocation, here)
        np.testing.assert_allclose(moved, stayed, rtol=0, atol=0 if source is target else ROUNDING)


def test_guesses_and_the_pages_that_were_lent_for_them(ranks):
    def draw(allocation, start, tokens, pages, draft_tokens=()):
        scheduled_req = ScheduledRequest(2, allocation, start, tokens, (pages,), Sampler(), LogprobOptions())
        return run(
            ranks.model, replace(scheduled_req, draft_tokens=[DraftToken(token, None) for token in draft_tokens])
        ).logprobs[0]

    plain = draw(-1, 0, PROMPT[:15], [5])
    for position in range(15, 19):
        plain += draw(-1, position, [plain[-1].token], [5, 6])
    tokens = [each.token for each in plain]
    guessed = draw(-2, 0, PROMPT[:15], [7, 8], [tokens[0], tokens[1] + 1, 9])
    guessed += draw(-2, 16, [tokens[1]], [7, 9], tokens[2:4])
    run(ranks.model, ScheduledRequest(3, -3, 0, PROMPT[:16], ([8],), None))
    assert guessed == plain
    assert draw(-2, 18, [tokens[3]], [7, 9]) == plain[4:]


@pytest.mark.parametrize(
    "flags", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}, {"load_format": "dummy"}]
)
def test_other_forms_of_weights_and_kv(folders, flags):
    with spread(folders[0], 2, **flags) as ranks:
        np.testing.assert_allclose(scores(ranks.model), scores(one_rank(folders[0], **flags)), atol=0.08)
        assert np.array_equal(scores(ranks.model, 7), scores(ranks.model))


@pytest.mark.parametrize("name", ["biased-llama", "wide-llama", "qwen3"])
def test_gguf(name):
    """On the reference backend, which rounds no activation. Some of these shards end inside a block."""
    flags = {"dtype": "float32", "max_running_requests": 4}
    with spread(sample(name), 2, ReferenceBackend, **flags) as ranks:
        np.testing.assert_allclose(scores(ranks.model), scores(one_rank(sample(name), "reference", **flags)), atol=0.01)
    with spread(sample(name), 2) as ranks:
        np.testing.assert_allclose(scores(ranks.model), scores(one_rank(sample(name))), atol=0.15)


def test_tied_embeddings_head_norms_and_bfloat16(tmp_path):
    config = CONFIG | {"model_type": "qwen3", "mlp_bias": False, "tie_word_embeddings": True, "torch_dtype": "bfloat16"}
    folder = write_checkpoint(tmp_path, config | {"architectures": ["Qwen3ForCausalLM"]}, random_weights(config), 3)
    with spread(folder, 2) as ranks:
        np.testing.assert_allclose(scores(ranks.model), scores(one_rank(folder)), atol=0.05)


def test_a_decoder_embeds(folders):
    def embedding(model):
        return np.frombuffer(
            run(model, ScheduledRequest(0, 0, 0, PROMPT, ([0, 1, 2],), None)).embeddings[0], np.float32
        )

    with spread(folders[0], 2, is_embedding=True) as ranks:
        expected = embedding(one_rank(folders[0], is_embedding=True))
        np.testing.assert_allclose(embedding(ranks.model), expected, atol=ROUNDING)


def test_the_smallest_pool_is_everyones(folders):
    with spread(folders[0], 2, others={"max_total_tokens": 160}) as ranks:
        assert ranks.model.info.limits == ranks.shards[0].info.limits
        assert ranks.model.info.limits.max_total_tokens == 160


def test_every_rank_says_how_the_launches_disagree(folders):
    for others, cause in [
        ({"quantization": "int8"}, "--quantization is int8 on rank 1, but None on rank 0"),
        ({"model_path": str(folders[1])}, "the digest of the model's weights"),
    ]:
        causes = SimpleQueue()
        with pytest.raises(RankLost, match=cause), spread(folders[0], 2, others=others, causes=causes):
            pass
        assert cause in causes.get()


def test_a_step_that_fails_on_one_rank_stops_them_all(folders, monkeypatch):
    causes = SimpleQueue()
    with spread(folders[0], 2, causes=causes) as ranks:
        monkeypatch.setattr(ranks.model._own, "launch", lambda _: 1 / 0)
        with pytest.raises(RankLost):
            scores(ranks.model)
        assert [causes.get(timeout=60) for _ in range(2)] == [
            "rank 0 failed: ZeroDivisionError('division by zero')"
        ] * 2
