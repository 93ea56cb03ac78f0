"""Unlimited-OCR version 1: SAM and CLIP encoders, and an MoE decoder that attends within an answer window."""

import re
from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem, TileRowLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Architecture, NumPositions
from headrace.models.layers.decoder import DecoderOptions, DenseMlp, LayerSpec, Sublayer, build_decoder
from headrace.models.layers.moe import SparseMoe, check_top_k
from headrace.models.rope import Factor
from headrace.models.vision import clip, sam
from headrace.models.vision.chunking import CHUNK_ROWS, Encoding, FloatArray, StageGroup
from headrace.models.vision.encoder import (
    Channels,
    ImageProcessorConfig,
    VisionModel,
    add_rowwise_stage,
    extract_patches,
    map_to_matrix,
    normalize_patches,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import FusedModules, MappedTensor, Shape
from headrace.utils.integers import ceil_div

Count = Annotated[int, Meta(ge=0)]
Side = Annotated[int, Meta(ge=1, le=2048)]
TileCount = Annotated[int, Meta(ge=1, le=128)]
ColorValue = Annotated[int, Meta(ge=0, le=255)]

# Maps transformers' in-memory names to the published ones, which really do misspell "separator".
_TO_PUBLISHED: Final = {
    "vision_tower.sam_encoder.layers": "sam_model.blocks",
    "vision_tower.sam_encoder": "sam_model",
    "vision_tower.vision_encoder.encoder": "vision_model.transformer",
    "vision_tower.vision_encoder": "vision_model",
    "patch_embed.projection": "patch_embed.proj",
    "neck.conv1": "neck.0",
    "neck.layer_norm1": "neck.1",
    "neck.conv2": "neck.2",
    "neck.layer_norm2": "neck.3",
    "proj.conv1": "net_2",
    "proj.conv2": "net_3",
    "multi_modal_projector": "projector.layers",
    "view_separator": "view_seperator",
}
_SAM_NORM: Final = re.compile(r"(sam_model\.blocks\.[0-9]+\.)layer_norm")
_SAM_TABLES: Final = (".pos_embed", ".rel_pos_h", ".rel_pos_w")


class _VisionConfig(Struct, frozen=True):
    sam_config: sam.SamConfig = sam.SamConfig()
    encoder_config: clip.ClipConfig = clip.ClipConfig()


class _Size(Struct, frozen=True):
    height: Side = 1024
    width: Side = 1024


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    may_be_flat: ClassVar[bool] = True

    resample: Annotated[int, Meta(ge=0, le=5)] = 3
    image_mean: Channels = 0.5
    image_std: Channels = 0.5
    size: _Size = _Size()
    crop_to_patches: bool = True
    min_patches: TileCount = 2
    max_patches: TileCount = 32
    tile_size: Side = 640
    background_color: tuple[ColorValue, ColorValue, ColorValue] = (127, 127, 127)
    maximum_pad_value: Count = 640


class UnlimitedOcr(Architecture, frozen=True, kw_only=True):
    """Unlimited-OCR. Each output token attends to the whole prompt, but only to the most recent output.

    That span of output is the answer window. The config calls its length `sliding_window`, although no layer has an
    ordinary sliding window.
    """

    model_type = "unlimited_ocr"
    image_processor_class = _ImageProcessorConfig
    vision_prefixes = (sam.PREFIX, clip.PREFIX, "model.projector", "model.image_newline", "model.view_seperator")

    max_position_embeddings: NumPositions = 32768
    sliding_window: NumPositions = 128
    layer_types: tuple[Literal["reference_sliding_attention"], ...] = ()
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive = 896
    n_routed_experts: Positive = 64
    n_shared_experts: Count = 2
    num_experts_per_tok: Positive = 6
    routed_scaling_factor: Factor = 1.0
    attention_bias: bool = False
    vision_config: _VisionConfig = _VisionConfig()
    image_token_id: Count = 128815

    sparse_attention_config: dict[str, Any] | None = None
    mlp_bias: Literal[False] = False
    use_mla: Literal[False] = False
    topk_method: Literal["greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[False] | None = False
    moe_layer_freq: Literal[1] = 1

    @classmethod
    def normalize_config(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The published config keeps the decoder's fields in `language_config`, and repeats most at its top level."""
        decoder = fields.get("language_config")
        if not isinstance(decoder, dict):
            return fields
        return decoder | {name: value for name, value in fields.items() if name != "language_config"}

    @property
    def answer_window(self) -> int:
        return self.sliding_window

    def is_sliding_by_default(self, layer: int) -> bool:
        return False

    @property
    def fused_modules(self) -> FusedModules:
        hidden = self.vision_config.encoder_config.hidden_size
        return {"qkv_proj": {f"{part}_proj": slice(i * hidden, (i + 1) * hidden) for i, part in enumerate("qkv")}}

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        for in_memory, published in _TO_PUBLISHED.items():
            name = name.replace(in_memory, published)
        name = _SAM_NORM.sub(r"\1norm", name)
        if name.startswith(f"{clip.PREFIX}.embeddings.patch_embedding."):  # CLIP reads SAM's output, not patches
            return []
        if name.endswith(_SAM_TABLES):
            return [map_to_matrix(f"{name}.weight", shape, outer=len(shape) - 1)]
        if name.startswith(sam.PREFIX) and len(shape) == 4:
            return [map_to_matrix(name, shape)]
        return super().map_weights(name, shape)

    def check(self) -> None:
        if self.sparse_attention_config:
            raise LaunchError("sparse_attention_config marks Unlimited-OCR version 2, which is not supported")
        super().check()
        check_top_k(self.num_experts_per_tok, self.n_routed_experts)
        sam_config, clip_config = self.vision_config.sam_config, self.vision_config.encoder_config
        if sam_config.downsample_channels[-1] != clip_config.hidden_size:
            raise LaunchError("vision_config: downsample_channels must end with encoder_config's hidden_size")
        if sam_config.image_size < sam_config.patch_size or clip_config.image_size < clip_config.patch_size:
            raise LaunchError("vision_config: image_size is less than patch_size")

    def _check_layer_types(self) -> None:
        if 0 < (count := len(self.mlp_layer_types)) < self.num_hidden_layers:
            raise LaunchError(f"mlp_layer_types has {count} entries for {self.num_hidden_layers} layers")

    def build(self, weights: Weights) -> Forward:
        options = DecoderOptions(qkv_bias=self.attention_bias, output_bias=self.attention_bias)
        return build_decoder(self, options, weights, mlp=self._mlp)

    def _mlp(self, layer: LayerSpec) -> Sublayer:
        mlp_types, intermediate = self.mlp_layer_types, self.moe_intermediate_size
        is_dense = mlp_types[layer.index] == "dense" if mlp_types else layer.index < self.first_k_dense_replace
        if is_dense:
            return DenseMlp(layer)
        routing = MoeRouting(self.num_experts_per_tok, renormalize=False, scale=self.routed_scaling_factor)
        return SparseMoe(
            layer, self.n_routed_experts, intermediate, routing, shared_size=intermediate * self.n_shared_experts
        )

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        settings, patch = convert(preprocessor, _ImageProcessorConfig, origin), self.vision_config.sam_config.patch_size
        view, crops = max(settings.size.height, settings.size.width), settings.crop_to_patches
        if min(view, settings.tile_size) < patch:
            raise LaunchError(f"{origin}: size and tile_size must each hold a patch of {patch} pixels")
        if settings.min_patches > settings.max_patches:
            raise LaunchError(
                f"{origin}: min_patches {settings.min_patches} is above max_patches {settings.max_patches}"
            )
        tiled = TileRowLayout(
            view, settings.tile_size, (settings.min_patches, settings.max_patches), settings.background_color
        )
        untiled = TileRowLayout(
            view, settings.tile_size, None, settings.background_color if view > settings.maximum_pad_value else None
        )
        # These are the publisher's mode names. Without `crop_to_patches`, the vision encoder is not sized for tiles.
        modes = (("gundam", tiled), ("base", untiled)) if crops else (("base", untiled),)
        info = settings.info(self.image_token_id, tiled if crops else untiled, patch, sam.DOWNSAMPLE)
        return replace(info, bare_chat=True, modes=modes)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        return _DeepEncoder(self, weights, info)


class _DeepEncoder:
    """Runs SAM on each tile and CLIP on SAM's output, and projects the two outputs together to the decoder's width."""

    def __init__(self, config: UnlimitedOcr, weights: Weights, info: ImageInfo) -> None:
        layout, vision, hidden = info.layout, config.vision_config, config.hidden_size
        assert isinstance(layout, TileRowLayout)
        sides = [layout.view // info.patch_size, *([layout.tile // info.patch_size] if layout.tile_counts else [])]
        max_rows = max(CHUNK_ROWS, info.tile_row_tokens(max(layout.view, layout.tile), 1) + 1)
        self._info, self._stages = info, StageGroup(vision.encoder_config.heads, max_rows)
        self._sam = sam.Sam(vision.sam_config, weights, self._stages, sides)
        self._clip = clip.Clip(vision.encoder_config, weights, self._stages)
        self.stage_groups = (self._stages, *self._sam.attention_groups)
        concat_size = 2 * vision.encoder_config.hidden_size
        projector = weights.linear({"model.projector.layers": hidden}, concat_size, bias=True, role="unquantized")
        self._projector = add_rowwise_stage(self._stages, weights.embedding_ops, projector, concat_size, hidden)
        self._image_newline = weights.host_vector("model.image_newline", hidden)
        self._view_separator = weights.host_vector("model.view_seperator", hidden)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Encodes one item, which is either the whole image or one row of square tiles.

        Each tile is encoded separately, into a square grid of tokens. The grids are then placed side by side, and each
        row of tokens is ended with the learned `image_newline` embedding.
        """
        info, tiles = self._info, []
        for left in range(0, mm_item.width, mm_item.height):
            patches = extract_patches(mm_item, info.patch_size, slice(left, left + mm_item.height))
            side = len(patches)
            rows = yield from self._encode_tile(
                normalize_patches(patches.reshape(side**2, 3, -1), info).reshape(side**2, -1)
            )
            tiles.append(rows.reshape(ceil_div(side, info.merge_size), -1))  # [token rows, token columns * hidden]
        newlines = np.tile(self._image_newline, (len(tiles[0]), 1))  # [token rows, hidden]
        lines = np.hstack([*tiles, newlines]).reshape(-1, len(self._image_newline))  # [tokens, hidden]
        # Only the item that shows the whole image has one more token, which is the view separator.
        return lines if len(lines) == mm_item.length else np.vstack([lines, self._view_separator])

    def _encode_tile(self, patches: FloatArray) -> Encoding:
        sam_features = yield from self._sam.encode(patches)
        clip_features = yield from self._clip.encode(sam_features)
        return (yield from self._stages.run_rowwise(self._projector, np.hstack([clip_features, sam_features])))
