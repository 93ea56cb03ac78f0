"""Nemotron-H and Nemotron 3, dense or MoE."""

from functools import cached_property
from typing import ClassVar

from headrace.models.loading.gguf.families import deepseek
from headrace.models.loading.gguf.families.llama import PermutedHeads
from headrace.models.loading.gguf.families.mamba import Mamba2Hybrid, mamba2_names
from headrace.models.loading.gguf.family import ATTENTION, MLP, Config


class NemotronH(Mamba2Hybrid, PermutedHeads):
    architecture = "NemotronHForCausalLM"
    outer_names: ClassVar = {
        "token_embd": "backbone.embeddings",
        "output_norm": "backbone.norm_f",
        "output": "lm_head",
    }
    # Whatever its type, a layer's only sublayer is called its mixer.
    layer_names = (
        {name: f"mixer.{module.partition('.')[2]}" for name, module in (ATTENTION | MLP | deepseek.MOE).items()}
        | mamba2_names("mixer")
        | {
            "attn_norm": "norm",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        }
    )
    layer_prefix = "backbone.layers"

    def read_config(self) -> Config:
        keys = self.keys
        keys.ignore("rope.dimension_count")  # no layer has RoPE
        kv_heads = keys.per_layer("attention.head_count_kv", self.num_layers)
        widths = keys.per_layer("feed_forward_length", self.num_layers)
        mlp_type = "moe" if self.has("ffn_gate_inp.weight") else "mlp"
        config = super().read_config() | {
            "layer_types": [
                mlp_type if width else "full_attention" if heads else "linear_attention"
                for heads, width in zip(kv_heads, widths, strict=True)
            ],
            "layer_norm_epsilon": self.norm_eps,
            "mamba_num_heads": self.mamba_heads,
            "mamba_head_dim": self.mamba_head_dim,
            "ssm_state_size": keys.size("ssm.state_size"),
            "n_groups": keys.size("ssm.group_count"),
            "conv_kernel": keys.size("ssm.conv_kernel"),
            "use_conv_bias": self.has("ssm_conv1d.bias"),
            "use_bias": self.has("ssm_in.bias"),
        }
        if mlp_type == "mlp":
            return config
        return {
            **config,
            **deepseek.moe_config(keys),
            "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.count("moe_latent_size", 0) or None,
        }

    @cached_property
    def norm_eps(self) -> float:
        fallback = self.keys.get("attention.layer_norm_epsilon", float, 1e-5)
        return float(self.keys.get("attention.layer_norm_rms_epsilon", float, fallback))
