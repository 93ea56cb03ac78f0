"""Ministral 3, and the text side of Mistral 3 checkpoints, which hold a Ministral 3 or a Mistral."""

import re
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, Struct

from headrace.backends.backend import Forward
from headrace.backends.ops import PositionScale
from headrace.config.field_types import Positive
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon, NumPositions
from headrace.models.families.mistral import Mistral
from headrace.models.layers.decoder import DecoderOptions, build_decoder
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_VISION: Final = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# The defaults in which a Mistral differs from a Ministral 3.
_MISTRAL_DEFAULTS: Final = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_position_embeddings": 131072}


class _QueryScaling(Struct):
    """The RoPE parameters that say how queries grow with their position, as in Llama 4."""

    llama_4_scaling_beta: Annotated[float, Meta(ge=0, le=1000)]
    original_max_position_embeddings: NumPositions


class _TextConfig(Struct, frozen=True):
    model_type: Literal["mistral", "ministral3"] = "ministral3"


class Ministral3(Mistral, frozen=True, kw_only=True):
    model_type = "ministral3"

    head_dim: Positive | None = 128
    max_position_embeddings: NumPositions = 262144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Positive | None = None

    def query_scale(self) -> PositionScale | None:
        scaling = convert(self.rope_scaling, _QueryScaling, "rope_parameters")
        return PositionScale(scaling.llama_4_scaling_beta, scaling.original_max_position_embeddings)

    def check(self) -> None:
        super().check()
        self.query_scale()

    def build(self, weights: Weights) -> Forward:
        return build_decoder(self, DecoderOptions(query_scale=self.query_scale()), weights)


class Mistral3(Ministral3, frozen=True, kw_only=True):
    """Ministral 3 and Devstral Small 2, or Mistral Small 3.1 and 3.2, whose text model is a plain Mistral."""

    model_type = "mistral3"

    text_config: _TextConfig = _TextConfig()

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        text = fields.get("text_config")
        if not isinstance(text, dict) or text.get("model_type") != "mistral":
            return fields
        return _MISTRAL_DEFAULTS | fields

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return [] if _VISION.match(name) else super().map_weights(name, shape)

    def query_scale(self) -> PositionScale | None:
        return None if self.text_config.model_type == "mistral" else super().query_scale()
