"""Compares every denoising step of the real engine with a cacheless loop over Transformers."""

from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headrace.backends.reference.kv import Kv
from headrace.core.sampling import LogprobOptions
from tests.features.diffusion.oracle import diffuse, load_relative
from tests.support.adapters import set_slot, write_adapter
from tests.support.diffusion import DIFFUSION, MASK, answers, request, write_diffusion
from tests.support.plans import FLOAT32_SET, load

# It ends inside a block of either size, with a mask token there that is not to be filled.
PROMPT = [*np.random.default_rng(1).integers(331, size=40).tolist(), MASK, 5]
EVERY_TOKEN = LogprobOptions(token_ids=tuple(token for token in range(331) if token != MASK))
JOINT = {"threshold": 0.15, "edit_threshold": 0.1, "max_post_edit_steps": 3}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(family, **changes):
        folder = write_diffusion(tmp_path_factory.mktemp(family), family, **changes)
        return folder, load_relative(folder)

    return write


def check(model, oracle, settings, new, adapter=0, tolerance=0.03):
    """Returns the number of denoising steps. The tolerance allows for 16-bit KV."""
    block, found, launch = model.info.limits.block, [], model.launch

    def launch_and_note(plan):
        step, (scheduled_req,) = launch(plan), plan.scheduled_reqs
        if scheduled_req.denoising:
            found.append((scheduled_req.tokens[-block:], [each.asked for each in step.result().logprobs[0]]))
        return step

    model.launch = launch_and_note
    algorithm = "JointThreshold" if "edit_threshold" in settings else "LowConfidence"
    (answer,) = answers(model, [request(0, PROMPT, new, logprobs=EVERY_TOKEN, adapter=adapter)], algorithm, **settings)
    tokens, steps = diffuse(oracle, PROMPT, new, block, **settings)
    assert [block_state for block_state, _ in found] == [block_state for block_state, _ in steps]
    for (_, ours), (_, theirs) in zip(found, steps, strict=True):
        errors = np.abs(np.delete(theirs.numpy(), MASK, 1) - ours)
        assert errors.mean() < 0.004 and errors.max() < tolerance
    assert [each.token for each in answer] == tokens
    return len(steps)


@pytest.mark.parametrize("family", DIFFUSION)
def test_a_higher_threshold_takes_more_steps_and_each_agrees(checkpoint, family, caplog):
    folder, oracle = checkpoint(family)
    models = [load(folder, FLOAT32_SET, skip_tokenizer_init=True, chunked_prefill_size=13)[0] for _ in range(3)]
    pairs = zip(models, (0.0, 0.12, 0.95), strict=True)
    steps = [check(model, oracle, {"threshold": threshold}, 29) for model, threshold in pairs]
    assert steps[0] < steps[1] < steps[2] == {4: 30, 32: 54}[models[0].info.limits.block]
    assert "no use" not in caplog.text


@pytest.mark.parametrize(
    ("family", "backend", "settings"),
    [
        ("sdar", FLOAT32_SET, {"threshold": 0.5, "edit_threshold": 0.0, "max_post_edit_steps": 16}),
        ("sdar_moe", FLOAT32_SET, JOINT | {"penalty_lambda": 0.5}),
        ("llada2_moe", FLOAT32_SET, JOINT | {"penalty_lambda": 2.0, "max_post_edit_steps": 0}),
    ],
)
def test_revisions_agree(checkpoint, family, backend, settings):
    folder, oracle = checkpoint(family)
    check(load(folder, backend, skip_tokenizer_init=True)[0], oracle, settings, 25)


@pytest.mark.parametrize("family", DIFFUSION)
def test_the_rounding_of_kv_is_the_only_difference(checkpoint, family, monkeypatch):
    monkeypatch.setattr(Kv, "_rounded", lambda _, heads: heads)
    folder, oracle = checkpoint(family)
    check(load(folder, skip_tokenizer_init=True)[0], oracle, JOINT, 25, tolerance=1e-4)


def test_another_block_size_and_llada2s_other_options(checkpoint):
    folder, oracle = checkpoint("llada2_moe", use_qkv_bias=True, use_qk_norm=False, first_k_dense_replace=0)
    model, info = load(folder, FLOAT32_SET, skip_tokenizer_init=True, dllm_algorithm_config={"block_size": 8})
    assert info.limits.block == 8
    check(model, oracle, {"threshold": 0.12}, 14)


@pytest.mark.parametrize(("family", "targets"), [("sdar", ["q_proj"]), ("llada2_moe", ["query_key_value", "dense"])])
def test_an_adapter_acts_as_if_it_were_merged(checkpoint, tmp_path, family, targets):
    base, _ = checkpoint(family, torch_dtype="float32")
    model, _ = load(base, FLOAT32_SET, skip_tokenizer_init=True, dtype="float32")
    set_slot(model, 1, write_adapter(tmp_path, base, targets))
    weights, pairs = load_file(base / "model.safetensors"), load_file(tmp_path / "adapter_model.safetensors")
    for name in weights:
        if (down := f"base_model.model.{name}".replace(".weight", ".lora_A.weight")) in pairs:
            weights[name] += 2 * pairs[down.replace("lora_A", "lora_B")] @ pairs[down]
    merged = write_diffusion(tmp_path / "merged", family, torch_dtype="float32")
    save_file(weights, merged / "model.safetensors")
    check(model, load_relative(merged), {"threshold": 0.12}, 6, adapter=1)
