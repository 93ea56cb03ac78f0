"""Translates a GGUF file's metadata into the fields of `config.json` and `generation_config.json`."""

from collections.abc import Mapping
from typing import Any, Final

from headrace.backends.dtypes import widen
from headrace.backends.quantized import dequantize
from headrace.formats.gguf.header import GgufHeader, damaged, unsupported
from headrace.formats.gguf.vocabulary import read_vocabulary
from headrace.models.loading.gguf.raw_tensors import RawTensor

ROPE_DIVISORS: Final = "rope_freqs.weight"

_FAMILIES: Final = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_REQUIRED: Final = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL: Final = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.freq_base": "rope_theta",
}
_SCALING: Final = {
    "rope.scaling.type": "rope_type",
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_IGNORED: Final = ("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_LAST_TOKEN_POOLING: Final = 3
# These keys are accepted only at these values, because any other value might change the model's output. For the same
# reason, a key of the model's architecture that no table in this file lists is rejected.
_NEUTRAL: Final = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "pooling_type": _LAST_TOKEN_POOLING,
}
_SAMPLING: Final = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def family_of(header: GgufHeader) -> str:
    file_type, family = header.fields.get("general.type", "model"), str(header.fields.get("general.architecture"))
    if file_type != "model":
        raise unsupported(header.path, f"general.type {file_type!r:.80}", "model")
    if family not in _FAMILIES:
        raise unsupported(header.path, f"general.architecture {family!r:.80}", ", ".join(_FAMILIES))
    return family


def config_fields(header: GgufHeader, family: str, tensors: Mapping[str, RawTensor]) -> dict[str, Any]:
    keys, sizes = header.under(f"{family}."), _sizes(header, family)
    _reject_unknown_keys(header, family, sizes["head_dim"])
    if "token_embd.weight" not in tensors:
        raise damaged(header.path, "it has no tensor token_embd.weight")
    num_layers = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    if num_layers != keys["block_count"]:
        raise damaged(
            header.path, f"{family}.block_count is {keys['block_count']}, but it has tensors for {num_layers}"
        )
    biased = {name.split(".")[-2].partition("_")[0] for name in tensors if name.endswith(".bias")}
    return sizes | {
        "architectures": [_FAMILIES[family] + ("Model" if "pooling_type" in keys else "ForCausalLM")],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "attn" in biased,
        "mlp_bias": "ffn" in biased,
        "rope_scaling": _rope_scaling(header, _rename(keys, _SCALING), tensors.get(ROPE_DIVISORS)),
    }


def generation_fields(header: GgufHeader) -> dict[str, Any]:
    return read_vocabulary(header).generation_config | _rename(header.under("general.sampling."), _SAMPLING)


def _sizes(header: GgufHeader, family: str) -> dict[str, Any]:
    keys = header.under(f"{family}.")
    for key in _REQUIRED | _OPTIONAL:
        if key in _REQUIRED and key not in keys:
            raise damaged(header.path, f"it has no {family}.{key}")
        if key in keys and not (isinstance(keys[key], int | float) and keys[key] > 0):
            raise unsupported(header.path, f"{family}.{key} = {keys[key]!r:.80}", "one positive number")
    return {"head_dim": keys["embedding_length"] // keys["attention.head_count"]} | _rename(keys, _REQUIRED | _OPTIONAL)


def _reject_unknown_keys(header: GgufHeader, family: str, head_dim: int) -> None:
    neutral = _NEUTRAL | {"attention.value_length": head_dim, "rope.dimension_count": head_dim}
    for key, value in header.under(f"{family}.").items():
        if key not in (*_REQUIRED, *_OPTIONAL, *_SCALING, *_IGNORED) and value != neutral.get(key):
            raise unsupported(header.path, f"{family}.{key} = {value!r:.80}")


def _rope_scaling(header: GgufHeader, scaling: dict[str, Any], divisors: RawTensor | None) -> dict[str, Any]:
    """As in llama.cpp, a factor without a type means linear scaling, and a factor of 0 means no scaling."""
    scaling = {"rope_type": "linear"} | scaling
    if scaling["rope_type"] == "none" or (scaling["rope_type"] == "linear" and scaling.get("factor", 0) in (0, 1)):
        scaling = {}
    if divisors is None:
        return scaling
    if scaling:
        raise unsupported(header.path, f"rope scaling on top of {ROPE_DIVISORS}")
    return {"rope_type": "rope_freqs", "divisors": widen(dequantize(divisors.read())).tolist()}


def _rename(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {name: keys[key] for key, name in names.items() if key in keys}
