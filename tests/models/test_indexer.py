"""DeepSeek-V3.2's sparse attention, on prompts over twenty times as long as the indexer's top-k."""

import numpy as np
import pytest
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from tests.models.test_families import write
from tests.support.adapters import Adapted, set_slot, write_with_peft
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, load
from tests.support.quantized_checkpoints import write_quantized

PROMPT = np.random.default_rng(1).integers(331, size=220).tolist()


@pytest.mark.parametrize("changes", [{}, {"mlp_layer_types": ["dense", "dense"]}], ids=["plain", "mlp_layer_types"])
def test_each_token_agrees_with_transformers(tmp_path, changes):
    folder = write(tmp_path, "deepseek_v32", first_k_dense_replace=2 if changes else 1)
    overrides = changes and changes | {"first_k_dense_replace": 0}
    oracle = load_oracle(folder)
    exact, native = (
        compare(oracle, load(folder, backend, json_model_override_args=overrides)[0], PROMPT, 20)[0]
        for backend in ("reference", FLOAT32_SET)
    )
    assert exact.max() < 1e-3
    assert np.sum(native > 5e-3) <= 2  # 16-bit keys may swap the k-th token with the next


@pytest.mark.parametrize("seed", [2, 3, 8])
def test_native_kernels_first_differ_only_where_two_keys_nearly_tie(tmp_path, monkeypatch, seed):
    select, by_layer = modeling_deepseek_v32.select_indexer_tokens, []

    def select_and_note(scores, *args, **kwargs):
        by_layer.append(scores[0].numpy().copy())
        return select(scores, *args, **kwargs)

    def nearly_ties(scores):
        last_chosen, first_left = np.sort(scores)[::-1][8:10]
        return last_chosen - first_left < 3e-4 * np.abs(scores).max()

    monkeypatch.setattr(modeling_deepseek_v32, "select_indexer_tokens", select_and_note)
    folder, prompt = write(tmp_path, "deepseek_v32"), np.random.default_rng(seed).integers(331, size=220).tolist()
    errors = compare(load_oracle(folder), load(folder, FLOAT32_SET)[0], prompt, 20)[0]
    ties = [any(nearly_ties(layer[at, : at + 1]) for layer in by_layer) for at in range(9, len(errors))]
    ties = np.array([False] * 9 + ties)
    assert ties.mean() < 0.1 and np.mean(errors > 5e-3) < 0.03
    assert ties[np.flatnonzero(errors > 5e-3)[:1]].all()  # later errors follow from that token's KV


def test_a_top_k_that_is_one_larger_does_not_agree(tmp_path):
    folder = write(tmp_path, "deepseek_v32")
    model, _ = load(folder, FLOAT32_SET, json_model_override_args={"index_topk": 10})
    errors = compare(load_oracle(folder), model, PROMPT, 2)[0]
    assert errors[:9].max() < 5e-3 < 0.05 < np.median(errors)


def test_fp8_blocks_load_under_the_published_settings(tmp_path, caplog):
    quantized, plain = write_quantized(tmp_path, "fp8-block", "deepseek_v32")
    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "scale_fmt": "ue8m0"}
    overrides = {"quantization_config": settings | {"weight_block_size": [128, 128]}}
    model, _ = load(quantized, FLOAT32_SET, json_model_override_args=overrides)
    assert np.sum(compare(load_oracle(plain), model, PROMPT[:100], 4)[0] > 5e-3) <= 2
    assert "no use" not in caplog.text


def test_an_adapter_on_the_indexer_agrees_with_peft(tmp_path):
    base = write(tmp_path / "base", "deepseek_v32")
    oracle = write_with_peft(tmp_path / "adapter", load_oracle(base), target_modules=["wq_b", "wk"])
    model, _ = load(base)
    set_slot(model, 1, tmp_path / "adapter")
    adapted, plain = (compare(oracle, runner, PROMPT[:60], 2)[0].mean() for runner in (Adapted(model, 1), model))
    assert adapted < 1e-3 < 0.03 < plain


def test_the_cache_holds_an_index_key_beside_each_latent_key(tmp_path):
    _, info = load(write(tmp_path, "deepseek_v32"))
    assert info.kv_bytes == info.limits.max_total_tokens * 2 * (26 + 6 + 10) * 2
