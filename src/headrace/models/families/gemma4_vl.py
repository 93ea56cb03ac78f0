"""Gemma 4's multimodal checkpoints. Their images are served, and their audio weights are not loaded."""

import re
from typing import Any, Final, Literal

from msgspec.structs import replace

from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageFrame, ImageInfo, TokenBudgetLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.families.gemma4 import Count, Gemma4, Gemma4Unified
from headrace.models.vision.encoder import Channels, ImageProcessorConfig, Resample, VisionModel
from headrace.models.vision.gemma4 import Gemma4VisionConfig, Gemma4VisionModel, map_vision_tensor
from headrace.models.vision.patch_embedder import PatchEmbedder, PatchEmbedderConfig, map_embedder_tensor
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_AUDIO: Final = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
_VISION: Final = re.compile(r"(?:model\.)?((?:vision_tower|vision_embedder|embed_vision)\..+)")
_VISION_PREFIXES: Final = ("model.vision_tower.", "model.vision_embedder.", "model.embed_vision.")


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    may_be_absent = True

    resample: Resample = 3
    image_mean: Channels = 0.0
    image_std: Channels = 1.0
    do_normalize: bool = False
    do_resize: Literal[True] = True
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4Multimodal(Gemma4, frozen=True, kw_only=True):
    model_type = "gemma4"
    image_processor_class = _ImageProcessorConfig
    vision_prefixes = _VISION_PREFIXES

    vision_config: Gemma4VisionConfig = Gemma4VisionConfig()
    image_token_id: Count = 258880
    boi_token_id: Count = 255999
    eoi_token_id: Count = 258882

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _without_absent_vision(super().normalize_config(fields))

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return self.bidirectional_images and self.is_sliding_layer(layer)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        if vision := _VISION.fullmatch(name):
            return map_vision_tensor(f"model.{vision[1]}", shape, self.vision_config)
        return [] if _AUDIO.match(name) else super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        vision = self.vision_config
        vision.check()
        return _image_info(self, preprocessor, origin, vision.position_embedding_size // vision.pooling_kernel_size)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Gemma4VisionModel(self.vision_config, self.hidden_size, weights, info)


class Gemma4UnifiedMultimodal(Gemma4Unified, frozen=True, kw_only=True):
    model_type = "gemma4_unified"
    image_processor_class = _ImageProcessorConfig
    vision_prefixes = _VISION_PREFIXES

    vision_config: PatchEmbedderConfig = PatchEmbedderConfig()
    image_token_id: Count = 258880
    boi_token_id: Count = 255999
    eoi_token_id: Count = 258882

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return _without_absent_vision(super().normalize_config(fields))

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return self.bidirectional_images and self.is_sliding_layer(layer)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        if vision := _VISION.fullmatch(name):
            return map_embedder_tensor(f"model.{vision[1]}", shape)
        return [] if _AUDIO.match(name) else super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        self.vision_config.check()
        return _image_info(self, preprocessor, origin, self.vision_config.mm_posemb_size)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return PatchEmbedder(self.vision_config, self.hidden_size, weights, info)


def _without_absent_vision(fields: dict[str, Any]) -> dict[str, Any]:
    """A `vision_config` of null means that the checkpoint has no vision encoder."""
    return fields | {"language_model_only": True} if fields.get("vision_config", {}) is None else fields


def _image_info(
    model: Gemma4Multimodal | Gemma4UnifiedMultimodal, preprocessor: dict[str, Any], origin: str, max_side: int
) -> ImageInfo:
    """`max_side` is the most tokens along one side of an image that the position embeddings cover."""
    settings, vision = convert(preprocessor, _ImageProcessorConfig, origin), model.vision_config
    patch, merge = vision.patch_size, vision.pooling_kernel_size
    if (settings.patch_size, settings.pooling_kernel_size) != (patch, merge):
        raise LaunchError(f"{origin}: patch_size and pooling_kernel_size must be the model's, {patch} and {merge}")
    if settings.max_soft_tokens > max_side:
        raise LaunchError(f"{origin}: max_soft_tokens must be at most {max_side}, for the model's position embeddings")
    info = settings.info(model.image_token_id, TokenBudgetLayout(settings.max_soft_tokens), patch, merge)
    frame = ImageFrame(model.boi_token_id, model.eoi_token_id)
    return replace(info, frame=frame, bidirectional=model.bidirectional_images)
