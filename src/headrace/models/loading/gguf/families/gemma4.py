"""Gemma 4, in its dense, mixture-of-experts and per-layer-embedding forms."""

from functools import cached_property
from typing import Final

from headrace.formats.gguf.header import unsupported
from headrace.models.loading.gguf.families.gemma import NORMS
from headrace.models.loading.gguf.family import ATTENTION, EXPERTS, MLP, QK_NORMS, Config, GgufFamily, rotary_fraction

_MOE: Final = EXPERTS | {
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_EPILOGUE: Final = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_UNROTATED: Final = 1e29  # the converter stops a pair from rotating by dividing its frequency by more than this


class Gemma4(GgufFamily):
    """Keys that end in "_swa" describe the sliding-window layers, and the usual keys describe the other layers."""

    architecture = "Gemma4ForCausalLM"
    outer_names = GgufFamily.outer_names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names = NORMS | ATTENTION | QK_NORMS | MLP | _MOE | _EPILOGUE

    def read_config(self) -> Config:
        keys, config = self.keys, super().read_config() | self.sliding_config(period=6)
        sliding_head_dim = keys.size("attention.key_length_swa")
        keys.expect("attention.value_length_swa", sliding_head_dim)
        keys.expect("rope.dimension_count_swa", sliding_head_dim)
        layers = [{"num_key_value_heads": heads, "head_dim": size} for heads, size in self._kv_shapes]
        keyed = (layer for layer in range(self.num_layers) if f"blk.{layer}.attn_k.weight" in self.raw_tensors)
        return config | {
            "head_dim": sliding_head_dim,
            "per_layer_config": {str(index): layer for index, layer in enumerate(layers)},
            "attention_k_eq_v": any(f"blk.{layer}.attn_v.weight" not in self.raw_tensors for layer in keyed),
            "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": len(set(keys.per_layer("feed_forward_length", self.num_layers))) > 1,
            "rope_local_base_freq": keys.get("rope.freq_base_swa", float, None),
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, None) or None,
            "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "enable_moe_block": self.has("ffn_gate_inp.weight"),
            "num_experts": keys.count("expert_count", 0),
            "top_k_experts": keys.count("expert_used_count", 0),
            "moe_intermediate_size": keys.count("expert_feed_forward_length", 0),
        }

    def rope_scaling(self) -> Config:
        divisors = self.take_rope_factors("rope_freqs.weight")
        rotated = divisors.count(1)
        if 2 * len(divisors) != self.head_dim or any(divisor < _UNROTATED for divisor in divisors[rotated:]):
            raise unsupported(self.path, "a rope_freqs.weight that does not describe proportional RoPE")
        return {"rope_type": "proportional", "partial_rotary_factor": rotary_fraction(rotated, len(divisors))}

    def q_and_kv_rows(self, layer: int) -> tuple[int, int]:
        kv_heads, head_dim = self._kv_shapes[layer]
        return self.num_heads * head_dim, kv_heads * head_dim

    @cached_property
    def intermediate_size(self) -> int:
        return self.keys.per_layer("feed_forward_length", self.num_layers)[0]

    @cached_property
    def num_kv_heads(self) -> int:
        return self._kv_shapes[0][0]

    @cached_property
    def _kv_shapes(self) -> list[tuple[int, int]]:
        """The number of KV heads in each layer, and their size."""
        sliding_head_dim = self.keys.size("attention.key_length_swa")
        sizes = (sliding_head_dim if sliding else self.head_dim for sliding in self.sliding_layers(period=6))
        return list(zip(self.keys.per_layer("attention.head_count_kv", self.num_layers), sizes, strict=True))
