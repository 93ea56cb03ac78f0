"""DeepSeek-V3, R1 and V3.2, and models in their layout such as Kimi K2."""

from collections.abc import Mapping
from functools import cached_property
from typing import Final

import numpy as np

from headrace.backends.ops import HostArray
from headrace.models.loading.gguf.family import (
    EXPERTS,
    MLP,
    PRE_NORMS,
    SIGMOID_GATING,
    Config,
    GgufFamily,
    mlp_names,
)
from headrace.models.loading.gguf.lazy_tensors import LazyTensor, computed
from headrace.models.loading.gguf.metadata import Metadata
from headrace.models.loading.gguf.raw_tensors import RawTensor

MOE: Final = (
    EXPERTS | mlp_names("mlp.shared_experts", "_shexp") | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
)


def moe_config(keys: Metadata) -> Config:
    """Returns the fields of DeepSeek's routing, which other families have adopted."""
    keys.expect("expert_gating_func", SIGMOID_GATING)
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_shared_experts": keys.count("expert_shared_count", 0),
        "n_group": keys.count("expert_group_count", 0) or 1,
        "topk_group": keys.count("expert_group_used_count", 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
    }


class DeepseekV3(GgufFamily):
    """Current files store `kv_b_proj` as `attn_k_b` and `attn_v_b`, and older ones store it whole."""

    architecture = "DeepseekV3ForCausalLM"
    layer_names = (
        PRE_NORMS
        | MLP
        | MOE
        | {
            "attn_q": "self_attn.q_proj",
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b.weight": "self_attn.kv_b_proj.weight",
            "attn_output": "self_attn.o_proj",
        }
    )

    def read_config(self) -> Config:
        keys = self.keys
        if "expert_gating_func" not in keys:
            raise keys.unsupported("expert_gating_func", "DeepSeek-V3's sigmoid, but not V2's softmax")
        suffix = "_mla" if "attention.key_length_mla" in keys else ""
        mla = {
            "q_lora_rank": keys.count("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": keys.size("attention.kv_lora_rank"),
            "qk_rope_head_dim": self.head_dim,
            "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - self.head_dim,
            "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        }
        keys.ignore("attention.key_length", "attention.value_length")
        return super().read_config() | mla | moe_config(keys)

    @cached_property
    def head_dim(self) -> int:
        """As in transformers, this is the part of a head that RoPE applies to."""
        return self.keys.size("rope.dimension_count")

    def rope_scaling(self) -> Config:
        # For this family, the converter stores a tenth of `mscale_all_dim`.
        mscale = round(10 * self.keys.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6)
        scaling = super().rope_scaling()
        return scaling | {"mscale": mscale, "mscale_all_dim": mscale} if scaling else scaling

    def split(self, layer: int, name: str, raw: RawTensor) -> Mapping[str, RawTensor]:
        # `restore` joins attn_v_b to attn_k_b, unless the file has both forms.
        is_covered = name == "attn_v_b.weight" or (name == "attn_k_b.weight" and self.has("attn_kv_b.weight"))
        return {} if is_covered else {name: raw}

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name != "attn_k_b.weight":
            return super().restore(name, raw)
        rank, nope_dim, v_dim = (self.config[size] for size in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        values = self.raw_tensor(raw.name.replace("attn_k_b", "attn_v_b"))
        raw.expect_shape((self.num_heads, rank, nope_dim))
        values.expect_shape((self.num_heads, v_dim, rank))
        return computed((self.num_heads * (nope_dim + v_dim), rank), _join_kv_b, raw, values)


class DeepseekV32(DeepseekV3):
    architecture = "DeepseekV32ForCausalLM"
    layer_names = DeepseekV3.layer_names | {
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }

    def read_config(self) -> Config:
        return super().read_config() | {
            "index_n_heads": self.keys.size("attention.indexer.head_count"),
            "index_head_dim": self.keys.size("attention.indexer.key_length"),
            "index_topk": self.keys.size("attention.indexer.top_k"),
        }


def _join_kv_b(keys: HostArray, values: HostArray) -> HostArray:
    """Joins [heads, rank, nope_dim] and [heads, v_dim, rank] into [heads, nope_dim + v_dim, rank]."""
    return np.concatenate([keys.swapaxes(1, 2), values], axis=1)
