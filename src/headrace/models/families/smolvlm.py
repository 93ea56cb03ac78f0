"""SmolVLM and Idefics3: Llama with a SigLIP vision encoder, which takes images as square tiles."""

from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem, TileLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.families.llama import Llama
from headrace.models.vision.chunking import Encoding
from headrace.models.vision.encoder import (
    Channels,
    ImageProcessorConfig,
    Resample,
    VisionModel,
    add_rowwise_stage,
    map_to_matrix,
)
from headrace.models.vision.siglip import SiglipConfig, SiglipEncoder
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_PREFIX: Final = "model.vision_model"
_PATCH_EMBED: Final = f"{_PREFIX}.embeddings.patch_embedding"


class _VisionConfig(SiglipConfig, frozen=True):
    hidden_size: Positive = 1152
    num_attention_heads: Positive = 16
    patch_size: Positive = 32


class _LongestEdge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=1 << 16)]


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    resample: Resample = 1
    image_mean: Channels = 0.5
    image_std: Channels = 0.5
    do_resize: bool = True
    size: _LongestEdge = _LongestEdge(4 * 364)
    max_image_size: _LongestEdge = _LongestEdge(364)
    do_image_splitting: bool = True


class Idefics3(Llama, frozen=True, kw_only=True):
    model_type = "idefics3"
    image_processor_class = _ImageProcessorConfig
    vision_prefixes = (_PREFIX, "model.connector")

    vision_config: _VisionConfig = _VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 128257
    scale_factor: Positive = 2

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        return [map_to_matrix(name, shape)] if name == f"{_PATCH_EMBED}.weight" else super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        settings, patch = convert(preprocessor, _ImageProcessorConfig, origin), self.vision_config.patch_size
        tile = settings.max_image_size.longest_edge
        if tile < patch or tile // patch % self.scale_factor:
            raise LaunchError(f"{origin}: max_image_size {tile} does not make whole tokens of {patch}-pixel patches")
        layout = TileLayout(
            tile, settings.size.longest_edge if settings.do_resize else None, settings.do_image_splitting
        )
        return settings.info(self.image_token_id, layout, patch, self.scale_factor)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return _SiglipVisionModel(self, weights, info)


class SmolVlm(Idefics3, frozen=True, kw_only=True):
    model_type = "smolvlm"


class _SiglipVisionModel:
    """SigLIP's ViT, then a connector that merges each square of patches into one token of the decoder's width."""

    def __init__(self, config: Idefics3, weights: Weights, info: ImageInfo) -> None:
        assert isinstance(info.layout, TileLayout)
        self._side, self._merge = info.layout.tile // info.patch_size, info.merge_size
        self._siglip = SiglipEncoder(config.vision_config, weights, _PREFIX, info, self._side)
        self.stage_groups = (stages,) = (self._siglip.stages,)
        hidden, merged_size = config.hidden_size, config.vision_config.hidden_size * info.merge_size**2
        connector = weights.linear(
            {"model.connector.modality_projection.proj": hidden}, merged_size, role="unquantized"
        )
        self._connector = add_rowwise_stage(stages, weights.embedding_ops, connector, merged_size, hidden)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        side, merge, (stages,) = self._side, self._merge, self.stage_groups
        x = yield from self._siglip.encode(mm_item)
        # The pixel shuffle gives [token row, token column, patch row within the token, merge * hidden].
        shuffled = x.reshape(side // merge, merge, side // merge, -1).swapaxes(1, 2)
        return (yield from stages.run_rowwise(self._connector, shuffled.reshape(mm_item.length, -1)))
