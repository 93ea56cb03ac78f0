"""The recurrent hybrid families: agreement with transformers, and the features that depend on their tensors."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import headrace
from headrace.core.errors import LaunchError
from headrace.core.weight_messages import UpdateFromDiskReq, UpdateFromFileReq
from headrace.models.config import read_config
from tests.features.weight_update.rig import Engine
from tests.support.adapters import Adapted, adapter_weights, set_slot, write_adapter, write_with_peft
from tests.support.checkpoints import write_checkpoint
from tests.support.hybrids import HYBRIDS, hybrid_weights, write_hybrid, write_quantized_hybrid
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, generate, load

PROMPT = np.random.default_rng(0).integers(331, size=70).tolist()
VARIANTS = {
    "qwen3_5-biased": ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
    "lfm2-biased": ("lfm2", {"conv_bias": True, "tie_word_embeddings": False}),
    "nemotron_h-clamped": ("nemotron_h", {"time_step_limit": [0.4, 0.9], "use_bias": True, "use_conv_bias": False}),
    "nemotron_h_moe-wide": ("nemotron_h_moe", {"moe_latent_size": None, "norm_topk_prob": False}),
    "granite_hybrid-rope": ("granite_hybrid", {"position_embedding_type": "rope", "mamba_n_groups": 2}),
    "granite-no-mamba": (
        "granite_hybrid",
        {"position_embedding_type": "rope", "layer_types": ["attention"] * 3},
    ),
}


def served(folder, backend=FLOAT32_SET, **flags):
    return load(folder, backend, skip_tokenizer_init=True, **flags)[0]


def logprobs(runner):
    return np.array([each.logprob for each in generate(runner, PROMPT, 1)[0]])


def unquantized_modules(model):
    matrices = {name: each for name, each in model.weights.parameters.items() if len(each.shape) == 2}
    return {name.split(".")[-2] for name, matrix in matrices.items() if not matrix.storage.scheme}


@pytest.mark.parametrize("variant", [*HYBRIDS, *VARIANTS])
def test_a_random_checkpoint_agrees_with_transformers(tmp_path, variant, caplog):
    family, changes = VARIANTS.get(variant, (variant, {}))
    oracle = load_oracle(write_hybrid(tmp_path, family, **changes))
    errors, shortfalls = compare(oracle, served(tmp_path), PROMPT, 8)
    assert errors.mean() < 0.004
    assert np.median(shortfalls) == 0
    assert compare(oracle, served(tmp_path, "reference"), PROMPT[:35], 2)[0].mean() < 0.004
    assert "no use" not in caplog.text


@pytest.mark.parametrize("family", HYBRIDS)
def test_an_update_under_any_names_gives_a_fresh_servers_answer(tmp_path, family):
    old, new = (write_hybrid(tmp_path / str(seed), family, seed) for seed in (0, 1))
    trainer = tmp_path / "trainer"
    load_oracle(new).bfloat16().save_pretrained(trainer, save_original_format=False)
    engine = Engine(None, model_path=str(old))
    before, after = engine.logprobs(PROMPT), Engine(None, model_path=str(new)).logprobs(PROMPT)
    engine.call(UpdateFromFileReq, str(trainer / "model.safetensors"))
    assert engine.logprobs(PROMPT) == after != before
    engine.call(UpdateFromFileReq, str(old / "model.safetensors"))
    assert engine.logprobs(PROMPT) == before
    engine.call(UpdateFromDiskReq, str(trainer))
    assert engine.logprobs(PROMPT) == after


QWEN_TARGETS = ["q_proj", "v_proj", "o_proj", "out_proj"]
TARGETS = {
    "qwen3_5": "all-linear",
    "qwen3_next": [*QWEN_TARGETS, "in_proj_qkvz", "in_proj_ba", "shared_expert.up_proj", "shared_expert_gate"],
    "lfm2": "all-linear",
    "nemotron_h": ["in_proj", "k_proj", "o_proj", "up_proj", "down_proj"],
    "granite_hybrid": ["in_proj", "q_proj", "input_linear", "output_linear"],
    "granite_hybrid_moe": ["in_proj", "shared_mlp.input_linear", "shared_mlp.output_linear"],
}


@pytest.mark.parametrize("family", TARGETS)
def test_an_adapter_agrees_with_peft(tmp_path, family):
    base = write_hybrid(tmp_path / "base", family)
    oracle = write_with_peft(tmp_path / "adapter", load_oracle(base), target_modules=TARGETS[family])
    set_slot(model := served(base), 1, tmp_path / "adapter")
    adapted, plain = (compare(oracle, runner, PROMPT[:35], 2)[0].mean() for runner in (Adapted(model, 1), model))
    assert adapted < 0.004 < 0.03 < plain


def test_a_nemotron_adapter_may_use_the_checkpoints_root_or_that_of_transformers(tmp_path):
    base, targets = write_hybrid(tmp_path / "base", "nemotron_h"), ["in_proj", "out_proj", "q_proj"]
    published, model = adapter_weights(base, targets), served(base)
    renamed = {name.replace("backbone.", "model."): values for name, values in published.items()}
    for slot, weights in enumerate((published, renamed), 1):
        set_slot(model, slot, write_adapter(tmp_path / str(slot), base, targets, weights=weights))
    first, second = (logprobs(Adapted(model, slot)) for slot in (1, 2))
    assert np.array_equal(first, second)
    assert np.abs(first - logprobs(model)).mean() > 0.03


def test_a_hybrid_embeds(tmp_path):
    decoder = load_oracle(write_hybrid(tmp_path, "lfm2")).model
    expected = decoder(torch.tensor([PROMPT]))[0][0, -1].detach().numpy()
    flags = {"is_embedding": True, "skip_tokenizer_init": True, "chunked_prefill_size": 16, "dtype": "float32"}
    with headrace.Engine(model_path=tmp_path, **flags) as engine:
        found = engine.encode(input_ids=PROMPT)["embedding"]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=0.002)


@pytest.mark.parametrize("family", HYBRIDS)
def test_random_weights_are_as_large_as_saved_ones_and_give_finite_logprobs(tmp_path, family):
    saved, random = (served(write_hybrid(tmp_path, family), load_format=each) for each in ("auto", "dummy"))
    assert saved.info.model.weight_bytes == random.info.model.weight_bytes
    assert np.isfinite(logprobs(random)).all()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_side_of_a_multimodal_qwen_skips_the_other_tensors(tmp_path, family, caplog):
    text = HYBRIDS[family]
    name = text["architectures"][0].replace("CausalLM", "ConditionalGeneration")
    config = {"architectures": [name], "model_type": family, "text_config": text, "language_model_only": True}
    weights = {name.replace("model.", "model.language_model."): each for name, each in hybrid_weights(text).items()}
    weights |= {name: np.ones((3, 5), np.float32) for name in ("mtp.fc.weight", "model.visual.merger.norm.weight")}
    multimodal = write_checkpoint(tmp_path / "multimodal", config, weights)
    assert np.array_equal(logprobs(served(multimodal)), logprobs(served(write_hybrid(tmp_path / "text", family))))
    assert "no use" not in caplog.text


@pytest.mark.parametrize(
    ("form", "family"),
    [
        ("fp8-block", "qwen3_5_moe"),
        ("awq", "qwen3_next"),
        ("gptq", "qwen3_5"),
        ("awq", "lfm2"),
        ("fp8-tensor", "nemotron_h_moe"),
        ("gptq", "granite_hybrid"),
        ("fp8-block", "granite_hybrid_moe"),
        ("fp8-tensor", "granite_hybrid_moe"),
    ],
)
def test_a_quantized_checkpoint_keeps_its_codes_beside_unquantized_projections(tmp_path, form, family, caplog):
    quantized, plain = map(partial(served, dtype="float32"), write_quantized_hybrid(tmp_path, form, family))
    assert np.abs(logprobs(quantized) - logprobs(plain)).mean() < 0.004
    kept = unquantized_modules(quantized)
    assert kept <= {"embed_tokens", "lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}
    assert "dequantized" not in caplog.text


def test_quantization_at_load_spares_the_narrow_gates(tmp_path):
    _, folder = write_quantized_hybrid(tmp_path, "awq", "qwen3_5_moe")
    kept = unquantized_modules(served(folder, quantization="int8"))
    assert kept == {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen3_5", {"linear_num_value_heads": 7}, "linear_num_key_heads must divide"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "layer_types has 1 entries"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_next", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ("lfm2", {"block_ff_dim": 1}, "no units"),
        ("lfm2_moe", {"layer_types": None}, "layer_types has 0 entries"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "layer_types 'X'"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"n_groups": 4}, "n_groups must divide"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("granite_hybrid", {"mamba_n_heads": 7}, "mamba_n_heads must divide"),
        ("granite_hybrid_moe", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(tmp_path, family, change, named):
    (tmp_path / "config.json").write_text(json.dumps(HYBRIDS[family] | change))
    with pytest.raises(LaunchError, match=named):
        read_config(tmp_path, {})


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen3_next", {"linear_key_head_dim": 9}, "taken from model.layers.0.linear_attn.conv1d.weight, has shape"),
        ("qwen3_5", {"num_attention_heads": 6}, "self_attn.q_proj.weight has shape"),
        ("nemotron_h", {"conv_kernel": 3}, "taken from backbone.layers.0.mixer.conv1d.weight, has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_as_it_was_saved(tmp_path, family, change, named):
    with pytest.raises(LaunchError, match=named):
        served(write_hybrid(tmp_path, family), json_model_override_args=change)
