"""Gemma 4's decoder in each of its forms: against transformers, in the engine, and under tensor parallelism."""

import json

import numpy as np
import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import ScheduledRequest
from headrace.core.weight_messages import UpdateFromDiskReq, UpdateFromFileReq
from headrace.models.config import read_config
from tests.features.weight_update.rig import PROMPT, Engine
from tests.runner.distributed.rig import run_logprobs, tensor_parallel
from tests.support.adapters import LINEAR, Adapted, set_slot, write_with_peft
from tests.support.gemma import FORMS, FULL, SLIDING, add_tensors, text_config, write_text
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, generate, load, page_tables, run

PER_LAYER = ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]


def start(path, **flags):
    return Engine(None, model_path=str(path), **flags)


@pytest.mark.parametrize("form", FORMS)
def test_a_random_checkpoint_agrees_with_transformers_however_it_is_saved(tmp_path, form, caplog):
    published = write_text(tmp_path / "published", form)
    oracle = load_oracle(published)
    for backend in ("reference", FLOAT32_SET):
        model, _ = load(published, backend)
        errors, shortfalls = compare(oracle, model, PROMPT[:70], 6)
        assert errors.mean() < 0.004, backend
        assert np.median(shortfalls) == 0, backend

    oracle.bfloat16().save_pretrained(tmp_path / "current", save_original_format=False)
    assert "per_layer_config" in json.loads((tmp_path / "current" / "config.json").read_text())
    assert generate(load(tmp_path / "current", FLOAT32_SET)[0], PROMPT[:40], 2) == generate(
        model, PROMPT[:40], 2, 29, 1
    )
    assert "no use" not in caplog.text


def test_layers_that_share_kv_cache_nothing_and_ignore_their_saved_key_weights(tmp_path):
    folder = write_text(tmp_path, "embeddings")
    add_tensors(folder, {f"model.layers.3.self_attn.{name}.weight": (42, 54) for name in ("k_proj", "v_proj")})
    model, info = load(folder, "cpu")
    assert [group.layers for group in model.config.architecture.cache_groups()] == [(1,), (0, 2)]
    assert load(folder, "cpu", load_format="dummy")[1].model.weight_bytes == info.model.weight_bytes


def test_layers_that_share_kv_give_the_same_bits_when_they_run_only_for_the_last_token(tmp_path):
    model, info = load(write_text(tmp_path, "embeddings"), "cpu")
    request = ScheduledRequest(0, 1, 0, PROMPT[:40], page_tables(info.limits, 41, 40), Sampler(), LogprobOptions(top=2))
    assert run(model, request).logprobs[0] == generate(model, PROMPT[:40], 1)[1]


@pytest.mark.parametrize("form", ["embeddings", "experts"])
def test_the_answer_is_the_same_chunked_batched_retracted_cached_and_speculated(tmp_path, form):
    folder = write_text(tmp_path, form)
    prompts = [PROMPT[:70], PROMPT[:50] + PROMPT[:20], PROMPT[3:60], PROMPT[5:40]]
    alone = start(folder, disable_radix_cache=True)
    expected = [alone.logprobs(prompt, 90) for prompt in prompts]

    tight = start(folder, chunked_prefill_size=13, max_total_tokens=336)
    assert [tight.finish(serial).logprobs for serial in [tight.submit(prompt, 90) for prompt in prompts]] == expected
    assert sum(outputs[-1].num_retractions for outputs in tight.outputs.values())

    warm = start(folder, speculative_algorithm="NGRAM")
    warm.logprobs(prompts[0], 1)
    again = warm.finish(warm.submit(prompts[0], 90))
    assert (again.cached, again.logprobs) == (64, expected[0])


@pytest.mark.parametrize("form", ["embeddings", "experts"])
def test_an_update_under_any_names_gives_a_fresh_servers_answer(tmp_path, form):
    old, new = (write_text(tmp_path / str(seed), form, seed) for seed in (0, 1))
    engine = start(old)
    before, after = engine.logprobs(), start(new).logprobs()
    load_oracle(new).bfloat16().save_pretrained(tmp_path / "trainer", save_original_format=False)
    engine.call(UpdateFromDiskReq, str(tmp_path / "trainer"))
    assert engine.logprobs() == after != before
    engine.call(UpdateFromFileReq, str(old / "model.safetensors"))
    assert engine.logprobs() == before


@pytest.mark.parametrize(("form", "targets"), [("embeddings", LINEAR + PER_LAYER), ("unified", LINEAR)])
def test_an_adapter_agrees_with_peft_on_one_rank_and_on_two(tmp_path, form, targets):
    base = write_text(tmp_path / "base", form, dtype=torch.float16)
    oracle = write_with_peft(tmp_path / "adapter", load_oracle(base), target_modules=targets)
    model, _ = load(base, "cpu", threads=1, skip_tokenizer_init=True)
    set_slot(model, 1, tmp_path / "adapter")
    adapted, plain = (compare(oracle, runner, PROMPT[:60], 2)[0].mean() for runner in (Adapted(model, 1), model))
    assert adapted < 0.004 < 0.03 < plain
    with tensor_parallel(base, 2) as ranks:
        set_slot(ranks.model, 1, tmp_path / "adapter")
        assert np.abs(run_logprobs(Adapted(ranks.model, 1)) - run_logprobs(Adapted(model, 1))).mean() < 1e-3


@pytest.mark.parametrize(("form", "num_ranks"), [("embeddings", 2), ("experts", 3)])
def test_tensor_parallelism_matches_one_rank_before_and_after_an_update(tmp_path, form, num_ranks):
    """With three ranks, the full-attention layers' two KV heads are replicated, and the others' three are not."""
    old, new = (write_text(tmp_path / str(seed), form, seed, torch.float16) for seed in (0, 1))
    before, after = (load(each, "cpu", threads=1, skip_tokenizer_init=True)[0] for each in (old, new))
    with tensor_parallel(old, num_ranks) as ranks:
        assert np.abs(run_logprobs(ranks.model) - run_logprobs(before)).mean() < 1e-3
        for name, parameter in after.weights.parameters.items():
            is_vector = len(parameter.shape) == 1
            values = parameter.values if is_vector else parameter.read_rows(after.ops, parameter.shape[0])
            ranks.model.weights.parameters[name].prepare_update(ranks.model.ops, name, values)()
        assert np.abs(run_logprobs(ranks.model) - run_logprobs(after)).mean() < 1e-3
        assert ranks.model.fingerprint() == after.fingerprint()


@pytest.mark.parametrize(
    ("form", "change", "named"),
    [
        ("experts", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("experts", {"top_k_experts": 8}, "top_k_experts"),
        ("experts", {"moe_intermediate_size": None}, "moe_intermediate_size"),
        ("experts", {"num_global_key_value_heads": 4}, "does not divide"),
        ("experts", {"per_layer_config": {"01": {"sliding_window": 5}}}, "sliding_window"),
        ("experts", {"rope_parameters": {SLIDING: {}, FULL: {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ("embeddings", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("embeddings", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("embeddings", {"pad_token_id": 331}, "pad_token_id"),
        ("unified", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(tmp_path, form, change, named):
    (tmp_path / "config.json").write_text(json.dumps(text_config(form, **change)))
    with pytest.raises(LaunchError, match=named):
        read_config(tmp_path, {})
