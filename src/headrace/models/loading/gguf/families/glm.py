"""GLM-4, dense or MoE."""

from headrace.models.loading.gguf.families import deepseek
from headrace.models.loading.gguf.family import ATTENTION, MLP, PRE_NORMS, QK_NORMS, Config, GgufFamily


class Glm4(GgufFamily):
    architecture = "Glm4ForCausalLM"
    layer_names = (
        PRE_NORMS
        | ATTENTION
        | {
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
            "ffn_up": "mlp.gate_up_proj",
            "ffn_down": "mlp.down_proj",
        }
    )
    partial_rotary = True


class Glm(Glm4):
    """The first GLM-4-9B and GLM-Edge, which GGUF stores under the name of their predecessor, ChatGLM."""

    architecture = "GlmForCausalLM"


class Glm4Moe(GgufFamily):
    architecture = "Glm4MoeForCausalLM"
    layer_names = (
        ATTENTION
        | QK_NORMS
        | MLP
        | deepseek.MOE
        | {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    )
    partial_rotary = True

    def read_config(self) -> Config:
        return super().read_config() | deepseek.moe_config(self.keys) | {"use_qk_norm": self.has("attn_q_norm.weight")}
