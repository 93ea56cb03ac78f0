"""The families with sliding windows, experts or MLA, against transformers in float32."""

import json

import numpy as np
import pytest
import torch
from transformers import (
    AutoModel,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
)

from headrace import Engine
from headrace.core.errors import LaunchError
from tests.models.conftest import ODD_SHAPE
from tests.support.adapters import Adapted, set_slot, write_with_peft
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint
from tests.support.oracle import compare, load_oracle
from tests.support.plans import FLOAT32_SET, generate, load

PROMPT = np.random.default_rng(0).integers(331, size=100).tolist()
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
VARIANTS = FAMILIES | {
    "ministral": FAMILIES["mistral"] | {"layer_types": ["sliding_attention", "full_attention"]},
    "mixtral-window": FAMILIES["mixtral"] | {"sliding_window": 16},
    "qwen2-window": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"} | SLIDING,
    "qwen3-window": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"} | SLIDING,
    "qwen3_moe-mixed": FAMILIES["qwen3_moe"] | SLIDING | {
        "norm_topk_prob": False, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1],
    },
    "gemma2-uncapped": FAMILIES["gemma2"] | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "smollm3-window": FAMILIES["smollm3"] | SLIDING | {
        "no_rope_layers": None, "layer_types": None, "no_rope_layer_interval": 2,
    },
    "granite": FAMILIES["granitemoe"] | {
        "architectures": ["GraniteForCausalLM"], "model_type": "granite", "attention_bias": True, "mlp_bias": True,
    },
    "glm": FAMILIES["glm4"] | {
        "architectures": ["GlmForCausalLM"], "model_type": "glm", "attention_bias": False, "partial_rotary_factor": 1.0,
    },
    "deepseek_v3-plain": FAMILIES["deepseek_v3"] | {
        "q_lora_rank": None, "rope_scaling": None, "rope_interleave": False, "norm_topk_prob": False,
        "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0,
    },
}  # fmt: skip


def write(folder, variant, **changes):
    config = TINY_LLAMA | ODD_SHAPE | VARIANTS[variant] | changes
    config = {name: value for name, value in config.items() if value is not None or name != "head_dim"}
    return write_checkpoint(folder, config, random_weights(config), shards=2)


def answer(folder, **flags):
    return generate(load(folder, FLOAT32_SET, skip_tokenizer_init=True, **flags)[0], PROMPT, 2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_random_checkpoint_agrees_with_transformers_however_it_is_saved(tmp_path, variant, caplog):
    published = write(tmp_path / "published", variant)
    oracle = load_oracle(published)
    for backend in ("reference", FLOAT32_SET):
        errors, shortfalls = compare(oracle, load(published, backend)[0], PROMPT, 12)
        assert errors.mean() < 0.004, backend
        assert np.median(shortfalls) == 0, backend

    # Save again under the in-memory tensor names, which are also what a trainer sends.
    oracle.bfloat16().save_pretrained(tmp_path / "current", save_original_format=False)
    assert "rope_parameters" in json.loads((tmp_path / "current" / "config.json").read_text())
    assert answer(tmp_path / "current") == answer(published)
    assert "no use" not in caplog.text


def test_the_text_side_of_a_multimodal_gemma(tmp_path, caplog):
    text = TINY_LLAMA | ODD_SHAPE | FAMILIES["gemma3"]
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=dict(text), vision_config=vision_config, image_token_index=331, eos_token_id=[1, 106]
    )
    oracle = Gemma3ForConditionalGeneration(config).float()
    decoder = write(tmp_path / "text", "gemma3")
    oracle.model.language_model.load_state_dict(load_oracle(decoder).model.state_dict())

    published = {"architectures": [type(oracle).__name__], "eos_token_id": [1, 106], "text_config": text}
    weights = {f"language_model.{name}": values for name, values in random_weights(text).items()}
    folders = [write_checkpoint(tmp_path / "published", published, weights), tmp_path / "saved", tmp_path / "in-memory"]
    for folder, original in zip(folders[1:], (True, False), strict=True):
        oracle.save_pretrained(folder, save_original_format=original)
    for folder in folders:
        model, info = load(folder, FLOAT32_SET, skip_tokenizer_init=True, dtype="bfloat16", language_model_only=True)
        assert generate(model, PROMPT, 2) == answer(decoder)
        assert (info.model.eos_token_ids, info.limits.context_length) == ((1, 106), 256)
    assert "no use" not in caplog.text

    adapted = write_with_peft(tmp_path / "adapter", oracle.eval(), target_modules=["q_proj", "v_proj"])
    set_slot(model, 1, tmp_path / "adapter")
    assert compare(adapted, Adapted(model, 1), PROMPT, 2, allocation=1)[0].mean() < 0.004


@pytest.mark.parametrize("family", ["ministral3", "mistral"])
def test_the_text_side_of_a_mistral3(tmp_path, family, caplog):
    text, decoder = TINY_LLAMA | ODD_SHAPE | FAMILIES[family], write(tmp_path / "text", family)
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Mistral3Config(text_config=dict(text), vision_config=vision_config, tie_word_embeddings=False)
    oracle, text_oracle = Mistral3ForConditionalGeneration(config).float(), load_oracle(decoder)
    oracle.model.language_model.load_state_dict(text_oracle.model.state_dict())
    oracle.lm_head.load_state_dict(text_oracle.lm_head.state_dict())
    for original in True, False:
        oracle.save_pretrained(tmp_path / str(original), save_original_format=original)
        assert answer(tmp_path / str(original), dtype="bfloat16") == answer(decoder)
    assert "no use" not in caplog.text


@pytest.mark.parametrize(("family", "name"), [("mistral", "MistralModel"), ("deepseek_v32", "DeepseekV32ForCausalLM")])
def test_a_decoder_with_a_sliding_window_or_an_indexer_embeds(tmp_path, family, name):
    folder, flags = write(tmp_path, family, architectures=[name]), {"is_embedding": family != "mistral"}
    oracle = AutoModel.from_pretrained(folder, experts_implementation="eager").float()
    expected = oracle(torch.tensor([PROMPT]))[0][0, -1].detach().numpy()
    with Engine(model_path=folder, skip_tokenizer_init=True, chunked_prefill_size=16, **flags) as engine:
        found = engine.encode(input_ids=PROMPT)["embedding"]
    np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=0.01)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_mtp_layer_is_ignored(tmp_path, caplog, family):
    folder = write(tmp_path, family, num_hidden_layers=3)
    load(folder, json_model_override_args={"num_hidden_layers": 2})
    assert "no use" not in caplog.text


def test_latent_attention_caches_only_the_compressed_kv(tmp_path):
    _, info = load(write(tmp_path, "deepseek_v3"))
    assert info.kv_bytes == info.limits.max_total_tokens * 2 * (26 + 6) * 2
    with pytest.raises(LaunchError, match="--kv-cache-dtype int8"):
        load(tmp_path, kv_cache_dtype="int8")


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("phi3", {"num_key_value_heads": 3}, "v_proj.weight, taken from model.layers.0.self_attn.qkv_proj.weight, has"),
        ("gpt_oss", {"intermediate_size": 70}, "taken from model.layers.0.mlp.experts.gate_up_proj, has shape"),
        ("deepseek_v3", {"v_head_dim": 12}, "kv_b_proj.weight has shape"),
        ("qwen3_moe", {"num_experts": 8}, "gate.weight has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_as_it_was_saved(tmp_path, family, change, named):
    with pytest.raises(LaunchError, match=named):
        load(write(tmp_path, family), json_model_override_args=change)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_weights_are_as_large_as_saved_ones(tmp_path, family):
    folder = write(tmp_path, family)
    saved, random = (load(folder, load_format=each)[1].model.weight_bytes for each in ("auto", "dummy"))
    assert saved == random
