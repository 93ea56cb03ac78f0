"""Unlimited-OCR, version 1: SAM and CLIP feed a decoder with experts, whose answer sees only a window of itself."""

import re
from functools import reduce
from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from headrace.backends.backend import Forward
from headrace.backends.ops import MoeRouting
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem, TileRowLayout
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Architecture, Positions
from headrace.models.layers.decoder import Block, Layer, Mlp, Variant, build_decoder
from headrace.models.layers.moe import Experts, check_choice
from headrace.models.layers.rope import Factor
from headrace.models.loading.weight_mapping import Fused, Piece, Shape
from headrace.models.loading.weights import Weights
from headrace.models.vision import clip, sam
from headrace.models.vision.encoder import (
    Channels,
    Preprocessor,
    VisionTower,
    flattened,
    normalized,
    patches_of,
    row_stage,
)
from headrace.models.vision.passes import PASS_ROWS, Encoding, Passes, Rows

Count = Annotated[int, Meta(ge=0)]
Side = Annotated[int, Meta(ge=1, le=2048)]
Tiles = Annotated[int, Meta(ge=1, le=128)]
Level = Annotated[int, Meta(ge=0, le=255)]

# From the names that transformers has in memory to the published ones, which spell "separator" like this.
_RENAMED: Final = {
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


class _Vision(Struct, frozen=True):
    sam_config: sam.SamConfig = sam.SamConfig()
    encoder_config: clip.ClipConfig = clip.ClipConfig()


class _Size(Struct, frozen=True):
    height: Side = 1024
    width: Side = 1024


class _Preprocessor(Preprocessor, frozen=True, kw_only=True):
    may_be_flat: ClassVar[bool] = True

    resample: Annotated[int, Meta(ge=0, le=5)] = 3
    image_mean: Channels = 0.5
    image_std: Channels = 0.5
    size: _Size = _Size()
    crop_to_patches: bool = True
    min_patches: Tiles = 2
    max_patches: Tiles = 32
    tile_size: Side = 640
    background_color: tuple[Level, Level, Level] = (127, 127, 127)
    maximum_pad_value: Count = 640


class UnlimitedOcr(Architecture, frozen=True, kw_only=True):
    model_type = "unlimited_ocr"
    preprocessor_fields = _Preprocessor

    max_position_embeddings: Positions = 32768
    sliding_window: Positions = 128
    layer_types: tuple[Literal["reference_sliding_attention"], ...] = ()
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Positive = 896
    n_routed_experts: Positive = 64
    n_shared_experts: Count = 2
    num_experts_per_tok: Positive = 6
    routed_scaling_factor: Factor = 1.0
    attention_bias: bool = False
    vision_config: _Vision = _Vision()
    image_token_id: Count = 128815

    sparse_attention_config: dict[str, Any] | None = None
    mlp_bias: Literal[False] = False
    use_mla: Literal[False] = False
    topk_method: Literal["greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[False] | None = False
    moe_layer_freq: Literal[1] = 1

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The published config has the decoder's fields in `language_config`, and most of them at its top too."""
        inner = fields.get("language_config")
        if not isinstance(inner, dict):
            return fields
        return inner | {name: value for name, value in fields.items() if name != "language_config"}

    @property
    def answer_window(self) -> int:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return False

    @property
    def fused(self) -> Fused:
        width = self.vision_config.encoder_config.hidden_size
        return {"qkv_proj": {f"{part}_proj": slice(at * width, (at + 1) * width) for at, part in enumerate("qkv")}}

    def pieces(self, name: str, shape: Shape) -> list[Piece]:
        name = _SAM_NORM.sub(r"\1norm", reduce(lambda name, pair: name.replace(*pair), _RENAMED.items(), name))
        if name.startswith(f"{clip.ROOT}.embeddings.patch_embedding."):  # SAM's output takes the place of patches
            return []
        if name.endswith(_SAM_TABLES):
            return [flattened(f"{name}.weight", shape, outer=len(shape) - 1)]
        if name.startswith(sam.ROOT) and len(shape) == 4:
            return [flattened(name, shape)]
        return super().pieces(name, shape)

    def check(self) -> None:
        if self.sparse_attention_config:
            raise LaunchError("sparse_attention_config marks Unlimited-OCR version 2, which is not supported")
        super().check()
        check_choice(self.num_experts_per_tok, self.n_routed_experts)
        first, second = self.vision_config.sam_config, self.vision_config.encoder_config
        if first.downsample_channels[-1] != second.hidden_size:
            raise LaunchError("vision_config: downsample_channels must end with encoder_config's hidden_size")
        if first.image_size < first.patch_size or second.image_size < second.patch_size:
            raise LaunchError("vision_config: image_size is less than patch_size")

    def _check_layer_types(self) -> None:
        if 0 < (count := len(self.mlp_layer_types)) < self.num_hidden_layers:
            raise LaunchError(f"mlp_layer_types has {count} entries for {self.num_hidden_layers} layers")

    def build(self, weights: Weights) -> Forward:
        variant = Variant(qkv_bias=self.attention_bias, output_bias=self.attention_bias)
        return build_decoder(self, variant, weights, mlp=self._mlp)

    def _mlp(self, layer: Layer) -> Block:
        kinds, inner = self.mlp_layer_types, self.moe_intermediate_size
        if kinds[layer.index] == "dense" if kinds else layer.index < self.first_k_dense_replace:
            return Mlp(layer)
        routing = MoeRouting(self.num_experts_per_tok, renormalize=False, scale=self.routed_scaling_factor)
        return Experts(layer, self.n_routed_experts, inner, routing, shared=inner * self.n_shared_experts)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        given, patch = convert(preprocessor, _Preprocessor, origin), self.vision_config.sam_config.patch_size
        view, crops = max(given.size.height, given.size.width), given.crop_to_patches
        if min(view, given.tile_size) < patch:
            raise LaunchError(f"{origin}: size and tile_size must each hold a patch of {patch} pixels")
        if given.min_patches > given.max_patches:
            raise LaunchError(f"{origin}: min_patches {given.min_patches} is above max_patches {given.max_patches}")
        tiled = TileRowLayout(view, given.tile_size, (given.min_patches, given.max_patches), given.background_color)
        whole = TileRowLayout(
            view, given.tile_size, None, given.background_color if view > given.maximum_pad_value else None
        )
        # The publisher's names. Without `crop_to_patches`, the tower is not built for tiles.
        modes = (("gundam", tiled), ("base", whole)) if crops else (("base", whole),)
        info = given.info(self.image_token_id, tiled if crops else whole, patch, sam.SHRINK)
        return replace(info, bare_chat=True, modes=modes)

    def build_tower(self, weights: Weights, info: ImageInfo, most_tokens: int) -> VisionTower:
        return _Tower(self, weights, info)


class _Tower:
    def __init__(self, config: UnlimitedOcr, weights: Weights, info: ImageInfo) -> None:
        layout, vision, hidden = info.layout, config.vision_config, config.hidden_size
        assert isinstance(layout, TileRowLayout)
        sides = [layout.view // info.patch, *([layout.tile // info.patch] if layout.tile_counts else [])]
        most_rows = max(PASS_ROWS, info.band_tokens(max(layout.view, layout.tile), 1) + 1)
        self._info, self._rows = info, Passes(vision.encoder_config.heads, most_rows)
        self._sam = sam.Sam(vision.sam_config, weights, self._rows, sides)
        self._clip = clip.Clip(vision.encoder_config, weights, self._rows)
        self.passes = (self._rows, *self._sam.attending)
        both = 2 * vision.encoder_config.hidden_size
        project = weights.linear({"model.projector.layers": hidden}, both, bias=True, role="exact")
        self._project = row_stage(self._rows, weights.embedding_ops, project, both, hidden)
        self._line_end = weights.host_vector("model.image_newline", hidden)
        self._view_end = weights.host_vector("model.view_seperator", hidden)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Its squares are encoded apart, but a line of tokens runs through all of them."""
        info, squares = self._info, []
        for left in range(0, mm_item.width, mm_item.height):
            patches = patches_of(mm_item, info.patch, slice(left, left + mm_item.height))
            side = len(patches)
            rows = yield from self._square(normalized(patches.reshape(side**2, 3, -1), info).reshape(side**2, -1))
            squares.append(rows.reshape(-(-side // info.merge), -1))
        lines = np.hstack([*squares, np.tile(self._line_end, (len(squares[0]), 1))]).reshape(-1, len(self._line_end))
        return lines if len(lines) == mm_item.length else np.vstack([lines, self._view_end])

    def _square(self, patches: Rows) -> Encoding:
        fine = yield from self._sam.encode(patches)
        coarse = yield from self._clip.encode(fine)
        return (yield from self._rows.each_row(self._project, np.hstack([coarse, fine])))
