"""Qwen3-VL, dense or MoE: Qwen3 with interleaved M-RoPE, and DeepStack features from its vision encoder."""

from functools import partial
from typing import Annotated, Any, Final, Literal

from msgspec import Meta
from msgspec.structs import replace

from headrace.config.field_types import Positive
from headrace.core.multimodal import ImageInfo
from headrace.models.architecture import NumPositions
from headrace.models.families.qwen import Qwen3, Qwen3Moe
from headrace.models.rope import interleaved_mrope_axes
from headrace.models.vision.chunking import IntArray
from headrace.models.vision.encoder import VisionModel
from headrace.models.vision.qwen import (
    VISION_PREFIX,
    Qwen3VisionConfig,
    Qwen3VisionModel,
    QwenImageProcessorConfig,
    map_vision_tensor,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape, transform_transposed

_MROPE_SECTION: Final = (24, 20, 20)


class Qwen3Vl(Qwen3, frozen=True, kw_only=True):
    model_type = "qwen3_vl"
    overflows_float16 = True
    image_processor_class = QwenImageProcessorConfig
    vision_prefixes = (VISION_PREFIX,)

    num_key_value_heads: Positive | None = 32
    max_position_embeddings: NumPositions = 128000
    rope_theta: float | None = 5e5
    use_sliding_window: Literal[False] = False
    vision_config: Qwen3VisionConfig = Qwen3VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 151655

    @property
    def mrope_axes(self) -> IntArray:
        return interleaved_mrope_axes(self.rope_scaling, self.heads.size // 2, _MROPE_SECTION)

    @property
    def deepstack_levels(self) -> int:
        return 0 if self.language_model_only else len(self.vision_config.deepstack_visual_indexes)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return map_vision_tensor(name, shape) or super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        return self.vision_config.image_info(self.image_token_id, preprocessor, origin)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Qwen3VisionModel(self.vision_config, weights, info, max_tokens, self.hidden_size)


class Qwen3VlMoe(Qwen3Moe, frozen=True, kw_only=True):
    model_type = "qwen3_vl_moe"
    overflows_float16 = True
    image_processor_class = QwenImageProcessorConfig
    vision_prefixes = (VISION_PREFIX,)

    num_key_value_heads: Positive | None = 16
    max_position_embeddings: NumPositions = 128000
    rope_theta: float | None = 5e5
    use_sliding_window: Literal[False] = False
    num_experts: Positive = 60
    num_experts_per_tok: Positive = 4
    moe_intermediate_size: Positive = 1408
    norm_topk_prob: Literal[True] = True
    vision_config: Qwen3VisionConfig = Qwen3VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 151655

    @property
    def mrope_axes(self) -> IntArray:
        return interleaved_mrope_axes(self.rope_scaling, self.heads.size // 2, _MROPE_SECTION)

    @property
    def deepstack_levels(self) -> int:
        return 0 if self.language_model_only else len(self.vision_config.deepstack_visual_indexes)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        """The published checkpoints stack the experts as [experts, inputs, outputs], and newer ones the other way.

        Only the shape tells them apart. As in transformers, a square matrix is not transposed.
        """
        hidden, intermediate = self.hidden_size, self.moe_intermediate_size
        transposed = {"gate_up_proj": (hidden, 2 * intermediate), "down_proj": (intermediate, hidden)}
        if shape[1:] == transposed.get(name.rpartition(".experts.")[2]) and shape[1] != shape[2]:
            experts = super().map_weights(name, (shape[0], shape[2], shape[1]))
            return [replace(mapped, transform=partial(transform_transposed, mapped)) for mapped in experts]
        return map_vision_tensor(name, shape) or super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        return self.vision_config.image_info(self.image_token_id, preprocessor, origin)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return Qwen3VisionModel(self.vision_config, weights, info, max_tokens, self.hidden_size)
