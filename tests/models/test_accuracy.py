"""The dense families, every kind of RoPE and every dtype, against transformers in float32."""

import json

import numpy as np
import pytest
from transformers import AutoConfig

from tests.support.checkpoints import SMOL, random_weights, write_checkpoint
from tests.support.oracle import PROMPTS, compare, compare_published, load_oracle, single_token_errors
from tests.support.plans import BEST_SETS, FLOAT32_SET, generate, load
from tests.support.rounding import match_kernels

QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
SCALING = {"factor": 4.0, "original_max_position_embeddings": 64}

VARIANTS = {
    "llama": {},
    "llama-tied-float16": {"tie_word_embeddings": True, "torch_dtype": "float16"},
    "llama-float32": {"torch_dtype": "float32"},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-ungrouped": {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": None},
    "linear-rope": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama3-rope": {
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALING,
    },
    "yarn": {"rope_scaling": {"rope_type": "yarn"} | SCALING},
    "yarn-mscale": {"rope_scaling": {"type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4} | SCALING},
    "yarn-untruncated": {"rope_scaling": {"type": "yarn", "truncate": False, "attention_factor": 0.8} | SCALING},
    "qwen2": QWEN2 | {"rope_theta": 1e6, "use_sliding_window": False, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": QWEN3 | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3-biases-yarn": QWEN3 | {"attention_bias": True, "rope_scaling": {"type": "yarn"} | SCALING},
}

PROMPT = np.random.default_rng(0).integers(331, size=100).tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_random_checkpoint_agrees_with_transformers(tmp_path, config, variant):
    config |= VARIANTS[variant]
    oracle = load_oracle(write_checkpoint(tmp_path, config, random_weights(config), shards=3))
    for backend in ("reference", FLOAT32_SET):
        errors, shortfalls = compare(oracle, load(tmp_path, backend)[0], PROMPT, 20)
        assert errors.mean() < 0.004, backend
        assert shortfalls.max() < 0.02, backend

    # The best instruction set may round activations to bfloat16, so the oracle does too.
    model, _ = load(tmp_path, BEST_SETS[-1])
    assert np.median(single_token_errors(match_kernels(oracle, model, BEST_SETS[-1]), model, range(12))) < 1e-4


@pytest.mark.parametrize("variant", ["llama", "llama3-rope", "qwen2", "qwen3-biases-yarn"])
def test_a_config_saved_by_current_transformers_gives_the_same_model(tmp_path, config, variant):
    config |= VARIANTS[variant]
    write_checkpoint(tmp_path, config, random_weights(config))
    older = generate(load(tmp_path)[0], PROMPT, 2)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert generate(load(tmp_path)[0], PROMPT, 2) == older


@pytest.mark.parametrize("backend", BEST_SETS)
def test_smollm2_agrees_with_transformers(backend):
    errors, shortfalls = compare_published(SMOL, PROMPTS[:2], backend)
    # Over 30 layers, an oracle that also rounds to bfloat16 would be no closer than this one.
    max_mean_error, max_shortfall = (0.0005, 0.01) if backend == FLOAT32_SET else (0.016, 0.2)
    assert errors.mean() < max_mean_error
    assert shortfalls.max() < max_shortfall
