"""OLMo 2."""

from headrace.models.loading.gguf.family import ATTENTION, MLP, QK_NORMS, GgufFamily


class Olmo2(GgufFamily):
    architecture = "Olmo2ForCausalLM"
    layer_names = (
        ATTENTION
        | QK_NORMS
        | MLP
        | {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    )
