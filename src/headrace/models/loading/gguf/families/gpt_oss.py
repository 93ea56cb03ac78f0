"""gpt-oss."""

from headrace.models.loading.gguf.family import ATTENTION, EXPERTS, Config, GgufFamily


class GptOss(GgufFamily):
    architecture = "GptOssForCausalLM"
    layer_names = (
        ATTENTION
        | EXPERTS
        | {
            "attn_norm": "input_layernorm",
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
        }
    )

    def read_config(self) -> Config:
        experts = {
            "intermediate_size": self.keys.size("expert_feed_forward_length"),
            "num_local_experts": self.keys.size("expert_count"),
            "num_experts_per_tok": self.keys.size("expert_used_count"),
        }
        return super().read_config() | self.sliding_config(period=2) | experts

    def rope_scaling(self) -> Config:
        """gpt-oss was trained without YaRN's truncation, which older files do not record."""
        scaling = super().rope_scaling()
        return {"truncate": False} | scaling if scaling else scaling
