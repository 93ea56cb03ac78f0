"""A model with several cache groups of different shapes, from the backends to the whole engine."""

import numpy as np
import pytest

import headrace
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from tests.runner.distributed.rig import tensor_parallel
from tests.support.mixed_groups import LAYERS, VOCAB, MixedGroups, expected_logprobs, write_mixed_groups
from tests.support.plans import FLOAT32_SET, generate, load

PROMPT = np.random.default_rng(0).integers(VOCAB, size=100).tolist()
GREEDY = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}


@pytest.fixture
def model(tmp_path, monkeypatch):
    return write_mixed_groups(tmp_path / "model", monkeypatch)


def error_of(runner):
    """Returns the mean logprob error over chunked prefill and a few decode steps."""
    scored, sampled = generate(runner, PROMPT, 6)
    expected = expected_logprobs(PROMPT + [each.token for each in sampled])
    return np.abs([each.logprob for each in scored + sampled] - expected).mean()


def answer(engine, prompt):
    info = engine.generate(input_ids=prompt, sampling_params=GREEDY, return_logprob=True)["meta_info"]
    return info["cached_tokens"], [tuple(entry[:2]) for entry in info["output_token_logprobs"]]


def test_layers_are_grouped_by_window_and_heads_and_a_sharing_layer_stores_nothing(model):
    loaded, info = load(model)
    full, sliding = CacheKind.FULL, CacheKind.SLIDING_WINDOW
    groups = [(group.kind, group.layers, group.window) for group in loaded.config.architecture.kv.groups]
    assert groups == [(full, (1,), 0), (full, (3,), 0), (sliding, (0,), 37), (sliding, (2,), 5)]
    token_bytes = [128, 64, 96, 128]
    assert info.kv_bytes == np.dot(token_bytes, [pool.tokens for pool in info.limits.pools])


@pytest.mark.parametrize("backend", ["reference", FLOAT32_SET])
@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("auto", 1e-3), ("int8", 2e-2)])
def test_a_backend_agrees_with_dense_attention(model, backend, kv_cache_dtype, tolerance):
    assert error_of(load(model, backend, kv_cache_dtype=kv_cache_dtype)[0]) < tolerance


def test_each_group_is_split_over_ranks_by_its_own_heads(model):
    unsharded, _ = load(model, "cpu")
    with tensor_parallel(model, 2) as ranks:
        assert error_of(ranks.model) < 1e-3
        for gathered, whole in zip(ranks.model.pools, unsharded.pools, strict=True):
            assert gathered.layout == whole.layout
            gathered.write([5], data := gathered.read([0], 16))
            assert data.any() and np.array_equal(gathered.read([5], 16), data)


def test_the_engine_gives_the_same_bits_from_a_prefix_hit_and_from_the_disk_cache(model, tmp_path):
    flags = {"max_total_tokens": 1024, "chunked_prefill_size": 24, "skip_tokenizer_init": True}
    flags |= {"enable_hierarchical_cache": True, "hicache_storage_dir": str(tmp_path / "kv")}
    with headrace.Engine(model_path=model, **flags) as engine:
        cached, first = answer(engine, PROMPT)
        logprobs, tokens = zip(*first, strict=True)
        assert cached == 0 and np.abs(logprobs - expected_logprobs([*PROMPT, *tokens])[-40:]).mean() < 1e-3
        assert answer(engine, PROMPT) == (96, first)
    with headrace.Engine(model_path=model, **flags) as engine:
        assert answer(engine, PROMPT) == (96, first)


@pytest.mark.parametrize("source", [1, 5], ids=["other heads", "a later layer"])
def test_a_layer_shares_only_the_kv_of_an_earlier_layer_like_it(model, monkeypatch, source):
    monkeypatch.setattr(MixedGroups, "kv_source", lambda _, layer: source if layer == len(LAYERS) - 1 else layer)
    with pytest.raises(LaunchError, match=f"layer 4 cannot share the KV of layer {source}"):
        load(model)
