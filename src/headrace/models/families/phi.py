"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections and optional partial RoPE."""

from typing import Any

from headrace.backends.backend import Forward
from headrace.models.architecture import Architecture, Epsilon, NumPositions
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, fused_gate_up, fused_qkv


class Phi3(Architecture, frozen=True, kw_only=True):
    model_type = "phi3"
    partial_rotary = True

    max_position_embeddings: NumPositions = 4096
    original_max_position_embeddings: int | None = 4096
    rms_norm_eps: Epsilon = 1e-5

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The first Phi-3 checkpoints called LongRoPE "su" or "yarn"."""
        rope = fields.get("rope_scaling")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            return fields | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return fields

    @property
    def fused_modules(self) -> FusedModules:
        return {"qkv_proj": fused_qkv(self.heads), **fused_gate_up(self.intermediate_size)}

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(), weights)
