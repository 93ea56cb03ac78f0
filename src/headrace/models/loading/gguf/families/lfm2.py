"""LFM2 and LFM2.5, dense or MoE."""

from typing import ClassVar

from headrace.models.loading.gguf.families import qwen
from headrace.models.loading.gguf.family import (
    ATTENTION,
    EXPERTS,
    MLP,
    PRE_NORMS,
    QK_NORMS,
    SIGMOID_GATING,
    Config,
    GgufFamily,
)


class Lfm2(GgufFamily):
    architecture = "Lfm2ForCausalLM"
    # Despite its name, token_embd_norm is the norm before the LM head.
    outer_names: ClassVar = {
        "token_embd": "model.embed_tokens",
        "token_embd_norm": "model.norm",
        "output": "lm_head",
    }
    layer_names = (
        PRE_NORMS
        | ATTENTION
        | QK_NORMS
        | MLP
        | {f"shortconv.{module}": f"conv.{module}" for module in ("in_proj", "conv", "out_proj")}
    )

    def read_config(self) -> Config:
        kv_heads = self.keys.per_layer("attention.head_count_kv", self.num_layers)
        return super().read_config() | {
            "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
            "norm_eps": self.norm_eps,
            "conv_L_cache": self.keys.size("shortconv.l_cache"),
            "conv_bias": self.has("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2Moe(Lfm2):
    architecture = "Lfm2MoeForCausalLM"
    layer_names = Lfm2.layer_names | EXPERTS | {"exp_probs_b.bias": "mlp.expert_bias"}

    def read_config(self) -> Config:
        self.keys.expect("expert_gating_func", SIGMOID_GATING)
        return {
            **super().read_config(),
            **qwen.moe_config(self.keys),
            "num_dense_layers": self.keys.count("leading_dense_block_count", 0),
            "use_expert_bias": self.has("exp_probs_b.bias"),
        }
