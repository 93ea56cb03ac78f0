"""Qwen3.5 and its successors, dense or MoE, and Qwen3-Next."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from headrace.models.loading.gguf.families import qwen
from headrace.models.loading.gguf.family import ATTENTION, EXPERTS, MLP, QK_NORMS, Config, GgufFamily, mlp_names
from headrace.models.loading.gguf.lazy_tensors import (
    LazyTensor,
    Order,
    a_log,
    reorder_column_heads,
    reorder_rows,
    reshaped,
    spread,
    without_norm_offset,
)
from headrace.models.loading.gguf.raw_tensors import RawTensor

_DELTA_NET: Final = {
    "ssm_q": "in_proj_q",  # `split` makes these three from attn_qkv
    "ssm_k": "in_proj_k",
    "ssm_v": "in_proj_v",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_LAYER: Final = {
    **ATTENTION,
    **QK_NORMS,
    **{name: f"linear_attn.{module}" for name, module in _DELTA_NET.items()},
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}
_MOE: Final = EXPERTS | mlp_names("mlp.shared_expert", "_shexp") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}


class _DeltaNetHybrid(GgufFamily):
    partial_rotary = True

    def read_config(self) -> Config:
        keys = self.keys
        self.key_heads, self.value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
        self.key_dim, self.value_dim = keys.size("ssm.state_size"), keys.size("ssm.inner_size") // self.value_heads
        if not self.value_dim:
            raise keys.unsupported("ssm.inner_size", "a multiple of ssm.time_step_rank")
        if self.value_heads % self.key_heads:
            raise keys.unsupported("ssm.group_count", "a divisor of ssm.time_step_rank")
        config = super().read_config() | {
            "full_attention_interval": keys.size("full_attention_interval", 4),
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.value_dim,
            "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        }
        if "attention.recurrent_layers" in keys:
            recurrent = keys.per_layer("attention.recurrent_layers", self.num_layers)
            config["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
        if self.has("ffn_gate_inp.weight"):
            shared_size = keys.size("expert_shared_feed_forward_length")
            config |= qwen.moe_config(keys) | {"shared_expert_intermediate_size": shared_size}
        return config

    def split(self, layer: int, name: str, raw: RawTensor) -> Mapping[str, RawTensor]:
        key_width, value_width = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        qkv = {"ssm_q.weight": key_width, "ssm_k.weight": key_width, "ssm_v.weight": value_width}
        match name:
            case "attn_qkv.weight" if f"blk.{layer}.ssm_a" in self.raw_tensors:
                return raw.split(qkv)
            case "attn_qkv_gate.weight":
                return raw.split(qkv | {"attn_gate.weight": value_width})
            case "ssm_beta_alpha.weight":
                return raw.split({"ssm_beta.weight": self.value_heads, "ssm_alpha.weight": self.value_heads})
        return super().split(layer, name, raw)

    def q_and_kv_rows(self, layer: int) -> tuple[int, int]:
        q_rows, kv_rows = super().q_and_kv_rows(layer)
        return 2 * q_rows, kv_rows  # each query comes with its output gate

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            return without_norm_offset(raw)
        if name == "ffn_gate_inp_shexp.weight":
            return reshaped(raw, 1, -1)
        return a_log(raw) if name == "ssm_a" else super().restore(name, raw)


class Qwen3Next(_DeltaNetHybrid):
    architecture = "Qwen3NextForCausalLM"
    # The first files kept in_proj_qkvz whole, as ssm_in.
    layer_names = _LAYER | _MOE | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}


class Qwen35(_DeltaNetHybrid):
    """In transformers, the value heads that share a key head are adjacent.

    The converter instead stores the first value head of every key head, then every second one, and so on. `restore`
    undoes that in each tensor that has rows or columns for the value heads.
    """

    architecture = "Qwen3_5ForCausalLM"
    layer_names = _LAYER | MLP

    def read_config(self) -> Config:
        config = super().read_config()
        config["rope_scaling"] |= qwen.mrope_config(self.keys)
        return config

    def restore(self, name: str, raw: RawTensor) -> LazyTensor:
        match name:
            case "ssm_v.weight" | "attn_gate.weight":
                return reorder_rows(raw, self._row_order(raw, self.value_dim))
            case "ssm_beta.weight" | "ssm_alpha.weight" | "ssm_dt.bias":
                return reorder_rows(raw, self._row_order(raw, 1))
            case "ssm_conv1d.weight":
                return reorder_rows(raw, self._row_order(raw, self.value_dim, start=2 * self.key_heads * self.key_dim))
            case "ssm_a":
                return a_log(raw, self._row_order(raw, 1))
            case "ssm_out.weight":
                raw.expect_shape((self.hidden_size, self.value_heads * self.value_dim))
                return reorder_column_heads(raw, self._head_order(), self.value_dim)
        return super().restore(name, raw)

    def _head_order(self) -> Order:
        return np.arange(self.value_heads).reshape(-1, self.key_heads).T.ravel()

    def _row_order(self, raw: RawTensor, rows_per_head: int, start: int = 0) -> Order:
        """Returns the order of a tensor's rows, of which those from `start` on belong to the value heads."""
        raw.expect_shape((start + self.value_heads * rows_per_head, *raw.shape[1:]))
        return np.concatenate([np.arange(start), start + spread(self._head_order(), rows_per_head)])


class Qwen35Moe(Qwen35):
    architecture = "Qwen3_5MoeForCausalLM"
    layer_names = _LAYER | _MOE
