"""SmolVLM and Idefics3: Llama with a SigLIP vision encoder, which takes images as square tiles."""

from functools import partial
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import HeadShape, UngatedActivation
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem, TileLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon
from headrace.models.families.llama import Llama
from headrace.models.vision.chunking import Encoding, StageGroup
from headrace.models.vision.encoder import (
    Channels,
    ImageProcessorConfig,
    VisionModel,
    extract_patches,
    load_clip_block,
    map_to_matrix,
    normalize_patches,
    vision_heads,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_PREFIX: Final = "model.vision_model"
_PATCH_EMBED: Final = f"{_PREFIX}.embeddings.patch_embedding"


class _VisionConfig(Struct, frozen=True):
    hidden_size: Positive = 1152
    intermediate_size: Positive = 3072
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 16
    num_channels: Literal[3] = 3
    image_size: Positive = 224
    patch_size: Positive = 32
    hidden_act: Literal["gelu_pytorch_tanh", "gelu_new", "gelu"] = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_attention_heads, 2)


class _LongestEdge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(ge=1, le=1 << 16)]


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 1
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
        vision, ops = config.vision_config, weights.embedding_ops
        hidden, patch_values, merged_size = (
            vision.hidden_size,
            3 * info.patch_size**2,
            vision.hidden_size * info.merge_size**2,
        )
        self._ops, self._info, self._side = ops, info, info.layout.tile // info.patch_size
        self._trained_side = vision.image_size // info.patch_size
        stages = StageGroup(vision.heads, self._side**2)
        self.stage_groups = (stages,)

        embed = weights.linear({_PATCH_EMBED: hidden}, patch_values, bias=True, role="unquantized")
        self._patch_embed = stages.add_stage(
            lambda context: embed(ops.input_embeddings(context, patch_values)), patch_values * hidden
        )
        positions = {f"{_PREFIX}.embeddings.position_embedding": self._trained_side**2}
        self._position_embedding = weights.linear(positions, hidden, role="unquantized").weight
        activation: UngatedActivation = "gelu" if vision.hidden_act == "gelu" else "gelu_tanh"
        block = partial(
            load_clip_block,
            hidden=hidden,
            intermediate=vision.intermediate_size,
            eps=vision.layer_norm_eps,
            activation=activation,
        )
        self._layers = [
            block(weights, f"{_PREFIX}.encoder.layers.{layer}").add_to(stages, ops)
            for layer in range(vision.num_hidden_layers)
        ]
        norm = weights.layer_norm(f"{_PREFIX}.post_layernorm", hidden, vision.layer_norm_eps)
        self._norm = stages.add_stage(
            lambda context: ops.layer_norm(ops.input_embeddings(context, hidden), norm), hidden
        )
        connector = weights.linear(
            {"model.connector.modality_projection.proj": config.hidden_size}, merged_size, role="unquantized"
        )
        self._connector = stages.add_stage(
            lambda context: connector(ops.input_embeddings(context, merged_size)), merged_size * config.hidden_size
        )

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        side, trained, merge, (stages,) = self._side, self._trained_side, self._info.merge_size, self.stage_groups
        patches = normalize_patches(extract_patches(mm_item, self._info.patch_size).reshape(side**2, 3, -1), self._info)
        x = yield from stages.run_rowwise(self._patch_embed, patches.reshape(side**2, -1))
        # The position embeddings may have been trained on a grid of another size. With both grids laid over the tile,
        # each patch takes the embedding of the trained grid's cell that its top left corner falls in.
        nearest = np.arange(side) * trained // side
        position_table = self._ops.read_rows(self._position_embedding, 0, trained**2)
        x += position_table[(nearest[:, None] * trained + nearest).ravel()]
        for layer in self._layers:
            x = yield from stages.run_attention(layer, x, [0, len(x)])
        x = yield from stages.run_rowwise(self._norm, x)
        # The pixel shuffle gives [token row, token column, patch row within the token, merge * hidden].
        shuffled = x.reshape(side // merge, merge, side // merge, -1).swapaxes(1, 2)
        return (yield from stages.run_rowwise(self._connector, shuffled.reshape(mm_item.length, -1)))
