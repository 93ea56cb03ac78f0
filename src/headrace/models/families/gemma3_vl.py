"""Gemma 3's multimodal checkpoints: the decoder, with a SigLIP vision encoder whose patches are pooled into tokens."""

import math
import re
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.backends.quantized import dequantize
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageFrame, ImageInfo, MultiModalItem, SquareLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.families.gemma import Gemma3
from headrace.models.vision.chunking import Encoding
from headrace.models.vision.encoder import (
    Channels,
    ImageProcessorConfig,
    Resample,
    VisionModel,
    add_rowwise_stage,
    average_pool,
    map_to_matrix,
)
from headrace.models.vision.siglip import SiglipConfig, SiglipEncoder
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_TokenId = Annotated[int, Meta(ge=0)]

_TOWER: Final = "model.vision_tower"
_PROJECTOR: Final = "model.multi_modal_projector"
# Each transformers release nests the encoder's tensors differently.
_VISION: Final = re.compile(r"(?:model\.)?(vision_tower|multi_modal_projector)\.(?:vision_model\.)?(.+)")


class _Size(Struct, frozen=True):
    height: Positive
    width: Positive


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    may_be_absent = True

    resample: Resample = 2
    image_mean: Channels = 0.5
    image_std: Channels = 0.5
    do_resize: Literal[True] = True
    size: _Size | None = None
    do_pan_and_scan: Literal[False] = False


class Gemma3Multimodal(Gemma3, frozen=True, kw_only=True):
    model_type = "gemma3"
    image_processor_class = _ImageProcessorConfig
    vision_prefixes = (f"{_TOWER}.", f"{_PROJECTOR}.")

    final_logit_softcapping: None = None  # transformers does not apply this field in the multimodal class
    vision_config: SiglipConfig = SiglipConfig()
    mm_tokens_per_image: Positive = 256
    image_token_index: _TokenId = 262144
    boi_token_index: _TokenId = 255999
    eoi_token_index: _TokenId = 256000

    def is_bidirectional_in_images(self, layer: int) -> bool:
        return True

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        if (vision := _VISION.fullmatch(name)) is None:
            return super().map_weights(name, shape)
        name = f"model.{vision[1]}.{vision[2]}"
        if name.startswith(f"{_TOWER}.head."):  # SigLIP's pooling head, which Gemma does not use
            return []
        if name == f"{_PROJECTOR}.mm_input_projection_weight":  # saved as [inputs, outputs]
            linear = f"{_PROJECTOR}.projection.weight"
            return [MappedTensor(linear, shape[::-1], lambda values: np.ascontiguousarray(dequantize(values).T))]
        return [map_to_matrix(name, shape) if name.endswith("patch_embedding.weight") else MappedTensor(name, shape)]

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        settings, vision = convert(preprocessor, _ImageProcessorConfig, origin), self.vision_config
        size, tokens_per_side = vision.image_size, math.isqrt(self.mm_tokens_per_image)
        if settings.size not in (None, _Size(size, size)):
            raise LaunchError(f"{origin}: size must be the vision encoder's image_size, {size} by {size}")
        merge, leftover = divmod(size // vision.patch_size, tokens_per_side)
        if leftover or not merge or tokens_per_side**2 != self.mm_tokens_per_image:
            raise LaunchError(
                f"mm_tokens_per_image {self.mm_tokens_per_image} does not divide the patches into squares"
            )
        info = settings.info(self.image_token_index, SquareLayout(size), vision.patch_size, merge)
        frame = ImageFrame(self.boi_token_index, self.eoi_token_index, start_is_marker=True, margin="\n\n")
        return replace(info, frame=frame, bidirectional=True)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return _Gemma3VisionModel(self, weights, info)


class _Gemma3VisionModel:
    def __init__(self, config: Gemma3Multimodal, weights: Weights, info: ImageInfo) -> None:
        vision, ops = config.vision_config, weights.embedding_ops
        self._side, self._merge = vision.image_size // vision.patch_size, info.merge_size
        self._siglip = SiglipEncoder(vision, weights, _TOWER, info, self._side)
        self.stage_groups = (self._siglip.stages,)
        norm = weights.norm(f"{_PROJECTOR}.mm_soft_emb_norm", vision.hidden_size, vision.layer_norm_eps, offset=1.0)
        linear = weights.linear(
            {f"{_PROJECTOR}.projection": config.hidden_size}, vision.hidden_size, role="unquantized"
        )
        self._project = add_rowwise_stage(
            self._siglip.stages, ops, lambda x: linear(ops.rms_norm(x, norm)), vision.hidden_size, config.hidden_size
        )

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        pooled = average_pool((yield from self._siglip.encode(mm_item)), self._side, self._merge)
        return (yield from self._siglip.stages.run_rowwise(self._project, pooled))
