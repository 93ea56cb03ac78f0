"""Qwen3.5 with images, dense or MoE. Its vision encoder is Qwen3-VL's, without DeepStack."""

from typing import Annotated, Any

from msgspec import Meta

from headrace.core.multimodal import ImageInfo
from headrace.models.families.qwen3_5 import Qwen35, Qwen35Moe
from headrace.models.vision.encoder import VisionModel
from headrace.models.vision.qwen import (
    VISION_PREFIX,
    Qwen3VisionConfig,
    Qwen3VisionModel,
    QwenImageProcessorConfig,
    map_vision_tensor,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape


class _VisionConfig(Qwen3VisionConfig, frozen=True, kw_only=True):
    deepstack_visual_indexes: tuple[()] = ()


class Qwen35Vl(Qwen35, frozen=True, kw_only=True):
    image_processor_class = QwenImageProcessorConfig
    vision_prefixes = (VISION_PREFIX,)

    vision_config: _VisionConfig = _VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 248056

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return map_vision_tensor(name, shape) or super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        return self.vision_config.image_info(self.image_token_id, preprocessor, origin)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Qwen3VisionModel(self.vision_config, weights, info, max_tokens, self.hidden_size)


class Qwen35VlMoe(Qwen35Moe, frozen=True, kw_only=True):
    image_processor_class = QwenImageProcessorConfig
    vision_prefixes = (VISION_PREFIX,)

    vision_config: _VisionConfig = _VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 248056

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return map_vision_tensor(name, shape) or super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        return self.vision_config.image_info(self.image_token_id, preprocessor, origin)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Qwen3VisionModel(self.vision_config, weights, info, max_tokens, self.hidden_size)
