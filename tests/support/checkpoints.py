"""Tiny random checkpoints, written without torch so that they take a fraction of a second."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.layouts import published_shapes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


# Each family's overrides of TINY_LLAMA, with the field names of its published checkpoints.
FAMILIES = {
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 21},
    "mixtral": {
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "sliding_window": None,
        "num_local_experts": 5, "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3,
        "moe_intermediate_size": 19, "norm_topk_prob": True,
    },
    "gemma2": {
        "architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "num_hidden_layers": 3, "sliding_window": 21,
        "query_pre_attn_scalar": 13, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0,
        "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True,
    },
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "num_hidden_layers": 3,
        "sliding_window": 21, "sliding_window_pattern": 2, "query_pre_attn_scalar": 13, "rope_local_base_freq": 70.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "tie_word_embeddings": True,
    },
    "phi3": {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "sliding_window": 21},
    "smollm3": {
        "architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3", "no_rope_layers": [0, 1],
        "layer_types": ["full_attention"] * 2, "tie_word_embeddings": True,
    },
    "olmo2": {"architectures": ["Olmo2ForCausalLM"], "model_type": "olmo2"},
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "num_local_experts": 5,
        "num_experts_per_tok": 2, "embedding_multiplier": 3.0, "attention_multiplier": 0.17, "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "glm4": {
        "architectures": ["Glm4ForCausalLM"], "model_type": "glm4", "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
    "glm4_moe": {
        "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True,
        "partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 19, "n_shared_experts": 2,
        "n_routed_experts": 7, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5,
    },
    "ministral3": {
        "architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3", "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 3, "llama_4_scaling_beta": 0.2,
        },
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "sliding_window": 21, "attention_bias": True,
        "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 7.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": False, "original_max_position_embeddings": 64},
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_attention_heads": 3,
        "num_key_value_heads": 3, "q_lora_rank": 17, "kv_lora_rank": 26, "qk_nope_head_dim": 9, "qk_rope_head_dim": 6,
        "head_dim": 6, "v_head_dim": 11, "first_k_dense_replace": 1, "moe_intermediate_size": 19, "n_shared_experts": 2,
        "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "rope_scaling": {
            "type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 64,
        },
    },
}  # fmt: skip
# With few index heads, ReLU would leave many scores at zero, and transformers breaks ties in no fixed way.
FAMILIES["deepseek_v32"] = FAMILIES["deepseek_v3"] | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "index_n_heads": 19,
    "index_head_dim": 10, "index_topk": 9,
}  # fmt: skip

# 12 of a head's 16 dimensions are rotary. Sequences of over 64 tokens use the long factors.
LONGROPE_PHI = FAMILIES["phi3"] | {
    "sliding_window": None, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 64, "hidden_size": 64,
    "rope_scaling": {"type": "su", "short_factor": [1, 1, 1.5, 2, 3, 3], "long_factor": [2, 4, 7, 9, 20, 30]},
}  # fmt: skip


def write_tiny_llama(folder, **config_overrides) -> Path:
    """Writes a random Llama, or one of the `FAMILIES`, with SmolLM2's tokenizer. `seed` selects other weights."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    seed = config_overrides.pop("seed", 0)
    config = TINY_LLAMA | config_overrides
    folder = write_checkpoint(folder, config, random_weights(config, seed))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(try_to_load_from_cache(SMOL, name) or hf_hub_download(SMOL, name), folder / name)
    return folder


def write_checkpoint(folder, config, weights, shards=1) -> Path:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    weight_map = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        save_file(
            {name: weights[name] for name in weights if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def random_weights(config, seed=0):
    """Returns weights under the family's published names, large enough that attention is sharp and context matters."""
    rng = np.random.default_rng(seed)
    dtype_name = config.get("dtype") or config["torch_dtype"]
    dtype = ml_dtypes.bfloat16 if dtype_name == "bfloat16" else np.dtype(dtype_name)
    weights = {}
    for name, shape in published_shapes(config).items():
        values = rng.standard_normal(shape, dtype=np.float32)
        if "norm" in name:
            values = values / 4 + ("gemma" not in config["model_type"])
        elif name.endswith(("bias", "sinks")):
            values /= 10 if "e_score" in name or "expert_bias" in name else 2
        elif "embed" in name and "gemma" in config["model_type"]:
            values /= shape[1] ** 0.5
        else:
            values *= (2 if "embed" in name or "lm_head" in name else 1.5) / shape[1] ** 0.5
        weights[name] = values.astype(dtype)
    return weights
