"""Phi-3, Phi-3.5 and Phi-4."""

from headrace.models.loading.gguf.family import ATTENTION, PRE_NORMS, Config, GgufFamily


class Phi3(GgufFamily):
    architecture = "Phi3ForCausalLM"
    layer_names = PRE_NORMS | ATTENTION | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"}
    partial_rotary = True

    def read_config(self) -> Config:
        return super().read_config() | {
            "sliding_window": self.keys.count("attention.sliding_window", 0) or None,
            "original_max_position_embeddings": self.keys.get("rope.scaling.original_context_length", int, None),
        }

    def rope_scaling(self) -> Config:
        if "rope_factors_long.weight" not in self.raw_tensors:
            return super().rope_scaling()
        self.keys.expect("rope.scaling.type", "longrope")
        return {
            "rope_type": "longrope",
            "long_factor": self.take_rope_factors("rope_factors_long.weight"),
            "short_factor": self.take_rope_factors("rope_factors_short.weight"),
            "attention_factor": self.keys.get("rope.scaling.attn_factor", float, 1.0),
        }
