"""Tiny random checkpoints of the recurrent hybrid families, with the fields and tensor names of the published ones."""

from functools import partial

import ml_dtypes
import numpy as np

from tests.support.checkpoints import write_checkpoint
from tests.support.quantized_checkpoints import FORMS

# No size is a multiple of a SIMD width, and no count of heads or groups divides evenly among two ranks.
_COMMON = {
    "vocab_size": 331, "hidden_size": 54, "intermediate_size": 77, "num_hidden_layers": 3, "num_attention_heads": 9,
    "num_key_value_heads": 3, "max_position_embeddings": 256, "torch_dtype": "bfloat16", "bos_token_id": 1,
    "eos_token_id": 2, "pad_token_id": 2,
}  # fmt: skip
_QWEN = _COMMON | {
    "head_dim": 24, "rms_norm_eps": 1e-5, "full_attention_interval": 2, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 10, "linear_value_head_dim": 13,
}  # fmt: skip
_QWEN_MROPE = {
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip
_QWEN_MOE = {
    "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 19, "shared_expert_intermediate_size": 23,
}  # fmt: skip
_LFM2 = _COMMON | {"norm_eps": 1e-4, "rope_theta": 500.0, "conv_L_cache": 3, "conv_bias": False}
_NEMOTRON = {name: value for name, value in _COMMON.items() if name != "num_hidden_layers"} | {
    "architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h", "head_dim": 22, "layer_norm_epsilon": 1e-4,
    "mamba_num_heads": 6, "mamba_head_dim": 13, "ssm_state_size": 10, "n_groups": 3, "conv_kernel": 4,
    "use_conv_bias": True, "use_bias": False, "time_step_limit": [0.0, float("inf")],
}  # fmt: skip
_GRANITE = _COMMON | {
    "architectures": ["GraniteMoeHybridForCausalLM"], "model_type": "granitemoehybrid", "tie_word_embeddings": True,
    "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope", "shared_intermediate_size": 45,
    "mamba_expand": 2, "mamba_n_heads": 6, "mamba_d_head": 18, "mamba_d_state": 10, "mamba_n_groups": 1,
    "mamba_d_conv": 4, "mamba_conv_bias": True, "mamba_proj_bias": False, "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6, "attention_multiplier": 0.3, "logits_scaling": 1.5, "rms_norm_eps": 1e-5,
}  # fmt: skip

HYBRIDS = {
    "qwen3_5": _QWEN | _QWEN_MROPE | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"},
    "qwen3_5_moe": _QWEN | _QWEN_MROPE | _QWEN_MOE | {
        "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text",
    },
    "qwen3_next": _QWEN | _QWEN_MOE | {
        "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "rope_theta": 500.0,
        "partial_rotary_factor": 0.25, "mlp_only_layers": [0], "norm_topk_prob": True,
    },
    "lfm2": _LFM2 | {
        "architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2", "full_attn_idxs": [1], "block_ff_dim": 110,
        "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 11,
    },
    "lfm2_moe": _LFM2 | {
        "architectures": ["Lfm2MoeForCausalLM"], "model_type": "lfm2_moe", "num_dense_layers": 1, "num_experts": 7,
        "layer_types": ["conv", "full_attention", "conv"], "num_experts_per_tok": 3, "moe_intermediate_size": 19,
        "use_expert_bias": True, "routed_scaling_factor": 1.5,
    },
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-M*-"},
    "nemotron_h_moe": _NEMOTRON | {
        "layers_block_type": ["mamba", "moe", "attention", "mamba", "moe"], "n_routed_experts": 7,
        "num_experts_per_tok": 3, "moe_intermediate_size": 19, "moe_shared_expert_intermediate_size": 23,
        "moe_latent_size": 21, "routed_scaling_factor": 1.5,
    },
    "granite_hybrid": _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granite_hybrid_moe": _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 19},
}  # fmt: skip

# With these sizes, every matrix's inputs fill whole quantization blocks, and AWQ's outputs fill whole words.
_BLOCK_SIZES = {
    "hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
    "block_ff_dim": 144, "block_multiple_of": 32, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2,
    "mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "moe_latent_size": 32, "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64, "shared_intermediate_size": 64,
}  # fmt: skip
_UNQUANTIZED = ".gate.", ".shared_expert_gate.", ".in_proj_a.", ".in_proj_b.", ".in_proj_ba.", ".router."


def write_hybrid(folder, family, seed=0, **changes):
    config = HYBRIDS[family] | changes
    return write_checkpoint(folder, config, hybrid_weights(config, seed))


def write_quantized_hybrid(folder, form, family):
    """Writes `folder/quantized`, and `folder/plain` with the same values in float32. Returns both."""
    settings, quantize = FORMS[form]
    config = HYBRIDS[family] | {name: size for name, size in _BLOCK_SIZES.items() if name in HYBRIDS[family]}
    quantized_config, quantized, plain = config | {"quantization_config": settings}, {}, {}
    for name, values in hybrid_weights(quantized_config).items():
        is_stack = values.ndim == 3 and "_linear." in name
        if is_stack or (values.ndim == 2 and "layers" in name and not any(module in name for module in _UNQUANTIZED)):
            tensors, values = (partial(_quantize_stack, quantize) if is_stack else quantize)(values.astype(np.float32))
            module = name.removesuffix("weight")
            quantized |= {module + suffix: np.ascontiguousarray(each) for suffix, each in tensors.items()}
        else:
            quantized[name] = values
        plain[name] = np.ascontiguousarray(values, np.float32)
    return (
        write_checkpoint(folder / "quantized", quantized_config, quantized),
        write_checkpoint(folder / "plain", config, plain),
    )


def _quantize_stack(quantize, experts):
    tensors, values = zip(*map(quantize, experts), strict=True)
    return {suffix: np.stack([each[suffix] for each in tensors]) for suffix in tensors[0]}, np.stack(values)


def hybrid_weights(config, seed=0):
    """Returns weights with which some heads forget within a few tokens, and others remember a whole prompt."""
    rng, weights = np.random.default_rng(seed), {}
    dtype = ml_dtypes.bfloat16 if config["torch_dtype"] == "bfloat16" else np.dtype(config["torch_dtype"])
    family = config["model_type"].split("_")[0]
    shapes = {"qwen3": _qwen, "lfm2": _lfm2, "nemotron": _nemotron, "granitemoehybrid": _granite}[family](config)
    if not config.get("tie_word_embeddings", family == "lfm2"):
        shapes["lm_head.weight"] = config["vocab_size"], config["hidden_size"]
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, dtype=np.float32)
        if "norm" in name:
            values = values / 4 + (family != "qwen3" or "linear_attn" in name)
        elif name.endswith("A_log"):
            values = rng.uniform(-5, 1, shape)
        elif len(shape) == 1:
            values /= 10 if name.endswith(("e_score_correction_bias", "expert_bias")) else 2
        else:
            values *= (2 if "embed" in name or "lm_head" in name else 1.2) / shape[-1] ** 0.5
        weights[name] = values.astype(dtype)
    return weights


def _under(parent, shapes):
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


def _modules(bias=False, **modules):
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if bias}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def _model(config, layers, root="model", embeddings="embed_tokens", norm="norm"):
    hidden = config["hidden_size"]
    shapes = _modules(**{embeddings: (config["vocab_size"], hidden), norm: (hidden,)})
    for index, layer in enumerate(layers):
        shapes |= _under(f"layers.{index}", layer)
    return _under(root, shapes)


def _attention(config, output="o_proj", norms=(), gated=False):
    hidden = config["hidden_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    query, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    projections = {"q_proj": (query * (1 + gated), hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden)}
    projections[output] = hidden, query
    return _modules(config.get("attention_bias"), **projections) | _modules(**dict.fromkeys(norms, (size,)))


def _mlp(width, inner, ups=("gate_proj", "up_proj"), down="down_proj"):
    return _modules(**dict.fromkeys(ups, (inner, width)), **{down: (width, inner)})


def _experts(count, hidden, each):
    shapes = _modules(gate=(count, hidden))
    for expert in range(count):
        shapes |= _under(f"experts.{expert}", each)
    return shapes


def _mamba2(hidden, heads, head_size, groups, state_size, kernel, conv_bias, proj_bias):
    inner = heads * head_size
    channels = inner + 2 * groups * state_size
    shapes = _modules(proj_bias, in_proj=(inner + channels + heads, hidden), out_proj=(hidden, inner))
    shapes |= _modules(conv_bias, conv1d=(channels, 1, kernel)) | _modules(norm=(inner,))
    return shapes | dict.fromkeys(("A_log", "dt_bias", "D"), (heads,))


def _delta_net(config):
    hidden, heads, value_size = map(config.get, ("hidden_size", "linear_num_value_heads", "linear_value_head_dim"))
    values = heads * value_size
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        widths = {"qkvz": channels + values, "ba": 2 * heads}
    shapes = _modules(**{f"in_proj_{part}": (width, hidden) for part, width in widths.items()})
    shapes |= _modules(conv1d=(channels, 1, config["linear_conv_kernel_dim"]), norm=(value_size,))
    return shapes | _modules(out_proj=(hidden, values)) | dict.fromkeys(("A_log", "dt_bias"), (heads,))


def _qwen(config):
    hidden, count, inner = map(config.get, ("hidden_size", "num_experts", "moe_intermediate_size"))

    def mlp(index):
        if not count or index in config.get("mlp_only_layers", ()):
            return _mlp(hidden, config["intermediate_size"])
        shapes = _under("shared_expert", _mlp(hidden, config["shared_expert_intermediate_size"]))
        shapes |= _modules(shared_expert_gate=(1, hidden), gate=(count, hidden))
        # Qwen3.5 stacks a layer's experts, except in its quantized checkpoints.
        if config["model_type"] == "qwen3_next" or "quantization_config" in config:
            return shapes | _experts(count, hidden, _mlp(hidden, inner))
        return shapes | {
            "experts.gate_up_proj": (count, 2 * inner, hidden),
            "experts.down_proj": (count, hidden, inner),
        }

    def layer(index):
        shapes = _modules(input_layernorm=(hidden,), post_attention_layernorm=(hidden,)) | _under("mlp", mlp(index))
        if (index + 1) % config["full_attention_interval"]:
            return shapes | _under("linear_attn", _delta_net(config))
        return shapes | _under("self_attn", _attention(config, norms=("q_norm", "k_norm"), gated=True))

    return _model(config, map(layer, range(config["num_hidden_layers"])))


def _lfm2(config):
    """`intermediate_size` must be the MLP's real width, which `block_ff_dim` must lead to."""
    hidden, count, names = config["hidden_size"], config.get("num_experts"), (("w1", "w3"), "w2")
    conv = {"conv": (hidden, 1, config["conv_L_cache"]), "in_proj": (3 * hidden, hidden), "out_proj": (hidden, hidden)}

    def layer(index):
        mlp = _mlp(hidden, config["intermediate_size"], *names)
        if count and index >= config["num_dense_layers"]:
            mlp = _experts(count, hidden, _mlp(hidden, config["moe_intermediate_size"], *names))
            mlp |= {"expert_bias": (count,)} if config["use_expert_bias"] else {}
        shapes = _modules(operator_norm=(hidden,), ffn_norm=(hidden,)) | _under("feed_forward", mlp)
        if config["layer_types"][index] == "conv" if count else index not in config["full_attn_idxs"]:
            return shapes | _under("conv", _modules(config["conv_bias"], **conv))
        return shapes | _under("self_attn", _attention(config, "out_proj", ("q_layernorm", "k_layernorm")))

    return _model(config, map(layer, range(config["num_hidden_layers"])), norm="embedding_norm")


def _nemotron(config):
    hidden, count, latent = map(config.get, ("hidden_size", "n_routed_experts", "moe_latent_size"))
    mamba = (
        "mamba_num_heads",
        "mamba_head_dim",
        "n_groups",
        "ssm_state_size",
        "conv_kernel",
        "use_conv_bias",
        "use_bias",
    )

    def mixer(layer_type):
        if layer_type in ("M", "mamba"):
            return _mamba2(hidden, *map(config.get, mamba))
        if layer_type in ("*", "attention"):
            return _attention(config)
        if layer_type == "-":
            return _mlp(hidden, config["intermediate_size"], ["up_proj"])
        shapes = _experts(count, hidden, _mlp(latent or hidden, config["moe_intermediate_size"], ["up_proj"]))
        shapes |= _under("shared_experts", _mlp(hidden, config["moe_shared_expert_intermediate_size"], ["up_proj"]))
        shapes |= _mlp(hidden, latent, ["fc1_latent_proj"], "fc2_latent_proj") if latent else {}
        return shapes | {"gate.e_score_correction_bias": (count,)}

    layer_types = config.get("layers_block_type") or config["hybrid_override_pattern"]
    layers = (_modules(norm=(hidden,)) | _under("mixer", mixer(each)) for each in layer_types)
    return _model(config, layers, "backbone", "embeddings", "norm_f")


def _granite(config):
    hidden, count, inner = map(config.get, ("hidden_size", "num_local_experts", "intermediate_size"))
    mamba = "n_heads", "d_head", "n_groups", "d_state", "d_conv", "conv_bias", "proj_bias"
    mixers = {
        "mamba": _under("mamba", _mamba2(hidden, *(config[f"mamba_{field}"] for field in mamba))),
        "attention": _under("self_attn", _attention(config)),
    }
    shared = config["shared_intermediate_size"]
    shapes = _modules(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
    shapes |= _under("shared_mlp", _modules(input_linear=(2 * shared, hidden), output_linear=(hidden, shared)))
    if count:
        stacks = _modules(input_linear=(count, 2 * inner, hidden), output_linear=(count, hidden, inner))
        shapes |= _under("block_sparse_moe", stacks | {"router.layer.weight": (count, hidden)})
    return _model(config, (shapes | mixers[each] for each in config["layer_types"]))
