"""Granite, dense or MoE, and Granite 4, with or without Mamba2 layers."""

from functools import cached_property

from headrace.models.loading.gguf.families.llama import PermutedHeads
from headrace.models.loading.gguf.families.mamba import Mamba2Hybrid, mamba2_names
from headrace.models.loading.gguf.family import EXPERTS, Config, GgufFamily, mlp_names


class Granite(Mamba2Hybrid, PermutedHeads):
    """The converter names a Granite 4 that has only attention after its predecessors, so one class reads them all."""

    architecture = "GraniteForCausalLM"
    layer_names = GgufFamily.layer_names | EXPERTS | mlp_names("mlp.shared_experts", "_shexp") | mamba2_names("mamba")

    def read_config(self) -> Config:
        keys = self.keys
        config = super().read_config() | {
            "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
            "attention_multiplier": keys.get("attention.scale", float, 0) or self.head_dim**-0.5,
            "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
            "logits_scaling": keys.get("logit_scale", float, 0) or 1.0,
            "num_local_experts": keys.count("expert_count", 0),
            "num_experts_per_tok": keys.count("expert_used_count", 0),
        }
        if "ssm.inner_size" in keys or not self._has_rope:
            return config | self._granite_4_config()
        return config | {"architectures": ["GraniteMoeForCausalLM"]} if config["num_local_experts"] else config

    @cached_property
    def _has_rope(self) -> bool:
        """The converter uses this unrelated key to say whether attention has RoPE."""
        return bool(self.keys.get("rope.scaling.finetuned", bool, True))

    def _granite_4_config(self) -> Config:
        keys = self.keys
        expand, remainder = divmod(keys.size("ssm.inner_size"), self.hidden_size)
        if remainder:
            raise keys.unsupported("ssm.inner_size", "a multiple of embedding_length")
        kv_heads = keys.per_layer("attention.head_count_kv", self.num_layers)
        return {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "layer_types": ["full_attention" if heads else "linear_attention" for heads in kv_heads],
            "position_embedding_type": "rope" if self._has_rope else "nope",
            "shared_intermediate_size": keys.count("expert_shared_feed_forward_length", 0) or self.intermediate_size,
            "mamba_expand": expand,
            "mamba_n_heads": self.mamba_heads,
            "mamba_n_groups": keys.size("ssm.group_count"),
            "mamba_d_state": keys.size("ssm.state_size"),
            "mamba_d_conv": keys.size("ssm.conv_kernel"),
            "mamba_conv_bias": self.has("ssm_conv1d.bias"),
            "mamba_proj_bias": self.has("ssm_in.bias"),
        }
