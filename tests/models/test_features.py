"""Each family and quantized format in a real engine: scheduling, weight updates, LoRA and --quantization."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from headrace.core.weight_messages import UpdateFromDiskReq, UpdateFromFileReq
from headrace.features.lora.config import AdapterError
from tests.features.weight_update.rig import PROMPT, Engine
from tests.models.conftest import ODD_SHAPE
from tests.support.adapters import Adapted, set_slot, write_adapter, write_with_peft
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, generate, load
from tests.support.quantized_checkpoints import LATENT, SIZES, write_quantized

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "gemma3": "all-linear",
    "phi3": "all-linear",
    "olmo2": "all-linear",
    "glm4": "all-linear",
    "granitemoe": ATTENTION,
    "gpt_oss": ATTENTION,
    "qwen3_moe": ATTENTION,
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
}


def write(folder, family, seed=0, **changes):
    config = TINY_LLAMA | ODD_SHAPE | FAMILIES[family] | changes
    return write_checkpoint(folder, config, random_weights(config, seed))


def start(path, **flags):
    return Engine(None, model_path=str(path), **flags)


def logprobs(runner):
    return np.array([each.logprob for each in generate(runner, PROMPT[:60], 1)[0]])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_is_the_same_chunked_batched_retracted_cached_and_speculated(tmp_path, family):
    folder = write(tmp_path, family)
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


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_under_any_names_gives_a_fresh_servers_answer(tmp_path, family):
    old, new = (write(tmp_path / str(seed), family, seed) for seed in (0, 1))
    engine = start(old)
    before, after = engine.logprobs(), start(new).logprobs()
    engine.call(UpdateFromDiskReq, str(new))
    assert engine.logprobs() == after != before
    engine.call(UpdateFromFileReq, str(old / "model.safetensors"))
    assert engine.logprobs() == before
    load_oracle(new).bfloat16().save_pretrained(tmp_path / "trainer", save_original_format=False)
    engine.call(UpdateFromFileReq, str(tmp_path / "trainer" / "model.safetensors"))
    assert engine.logprobs() == after
    engine.call(UpdateFromDiskReq, str(tmp_path / "trainer"))


@pytest.mark.parametrize(
    ("change", "named"),
    [({"sliding_window": 22}, "sliding_window"), ({"sliding_window_pattern": 3}, "layer_types")],
)
def test_an_update_with_another_sliding_window_is_refused(tmp_path, change, named):
    engine, config = start(write(tmp_path, "gemma3")), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert named in engine.refusal(UpdateFromDiskReq, str(tmp_path))


@pytest.mark.parametrize(
    ("form", "family"), [("fp8-block", "deepseek_v3"), ("gptq", "phi3"), ("mxfp4", "gpt_oss"), ("modelopt-nvfp4", None)]
)
def test_quantized_weights_are_replaced_only_by_the_same_format(tmp_path, form, family):
    (old, _), (new, plain) = (write_quantized(tmp_path / str(seed), form, family, seed) for seed in (0, 1))
    engine = start(old)
    assert "only a checkpoint quantized in the same way" in engine.refusal(UpdateFromDiskReq, str(plain))
    engine.call(UpdateFromDiskReq, str(new))
    assert engine.logprobs() == start(new).logprobs()


def test_float_weights_can_replace_awq_weights(tmp_path):
    (old, _), (_, new) = (write_quantized(tmp_path / str(seed), "awq", seed=seed) for seed in (0, 1))
    engine, name = start(old), "model.layers.1.mlp.up_proj.weight"
    engine.call(UpdateFromDiskReq, str(new))
    expected = load_file(new / "model.safetensors")[name]
    found = engine.model.weights.parameters[name].read_rows(engine.model.ops, len(expected))
    assert np.abs(found - expected).mean() < expected.std() / 10


@pytest.mark.parametrize(("form", "family"), [("fp8-block", "deepseek_v3"), ("mxfp4", "gpt_oss")])
def test_experts_are_restored_after_an_offload(tmp_path, form, family):
    model, _ = load(write_quantized(tmp_path, form, family)[0], "cpu")
    before = logprobs(model)
    model.offload_weights()()
    assert np.array_equal(logprobs(model), before)


@pytest.mark.parametrize("family", TARGETS)
def test_an_adapter_agrees_with_peft(tmp_path, family):
    base = write(tmp_path / "base", family)
    oracle = write_with_peft(tmp_path / "adapter", load_oracle(base), target_modules=TARGETS[family])
    model, _ = load(base, FLOAT32_SET)
    set_slot(model, 1, tmp_path / "adapter")
    adapted, plain = (compare(oracle, runner, PROMPT[:60], 2)[0].mean() for runner in (Adapted(model, 1), model))
    assert adapted < 0.004 < 0.03 < plain


def test_an_adapter_fits_weights_with_an_activation_order(tmp_path):
    quantized, plain = write_quantized(tmp_path, "gptq")
    models, adapter = [load(each)[0] for each in (quantized, plain)], write_adapter(tmp_path / "adapter", plain)
    for model in models:
        set_slot(model, 1, adapter)
    assert np.abs(np.subtract(*(logprobs(Adapted(model, 1)) for model in models))).mean() < 0.001
    name = "model.layers.0.mlp.down_proj.weight"
    np.testing.assert_array_equal(*(each.weights.parameters[name].read_rows(each.ops, 3) for each in models))


@pytest.mark.parametrize(("target", "named"), [("up_proj", "experts"), ("gate", "gate"), ("kv_b_proj", "kv_b_proj")])
def test_an_adapter_for_an_unsupported_module_is_refused(tmp_path, target, named):
    base = write(tmp_path / "base", "deepseek_v3")
    with pytest.raises(AdapterError, match=f"adapting {named} is not supported"):
        set_slot(load(base)[0], 1, write_adapter(tmp_path / "adapter", base, [target]))


@pytest.mark.parametrize("family", ["gemma2", "phi3", "gpt_oss", "deepseek_v3"])
def test_quantization_at_load_spares_routers(tmp_path, family):
    folder = write(tmp_path, family, **SIZES | (LATENT if family == "deepseek_v3" else {}))
    plain, small = (load(folder, "cpu", quantization=each)[0] for each in (None, "int8"))
    assert 0 < np.median(np.abs(logprobs(small) - logprobs(plain))) < 0.1
    kept = {
        name.split(".")[-2]
        for name, parameter in small.weights.parameters.items()
        if len(parameter.shape) == 2 and not parameter.storage.scheme
    }
    assert kept <= {"gate", "router", "kv_b_proj"}
