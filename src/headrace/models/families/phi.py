"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and heads of which only a part may turn."""

from typing import Any

from headrace.backends.backend import Forward
from headrace.models.architecture import Architecture, Epsilon, Positions
from headrace.models.layers.decoder import Variant, build_decoder
from headrace.models.loading.weight_mapping import Fused, gate_then_up, query_key_value
from headrace.models.loading.weights import Weights


class Phi3(Architecture, frozen=True, kw_only=True):
    model_type = "phi3"
    partial_rotary = True

    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: int | None = 4096
    rms_norm_eps: Epsilon = 1e-5

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The first releases had other names for longrope."""
        rope = fields.get("rope_scaling")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            return fields | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return fields

    @property
    def fused(self) -> Fused:
        return {"qkv_proj": query_key_value(self.heads), **gate_then_up(self.intermediate_size)}

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, Variant(), weights)
