"""Qwen2.5-VL: a Qwen2 that reads whole images of any shape, and turns by their rows and columns."""

import math
from functools import partial
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, Heads, Rotary, Tensor
from headrace.config.server_args import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import DynamicResolutionLayout, ImageInfo, MultiModalItem
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon
from headrace.models.families.qwen import Qwen2
from headrace.models.loading.weight_mapping import Piece, Shape
from headrace.models.loading.weights import Weights
from headrace.models.vision.encoder import (
    Block,
    Channels,
    Preprocessor,
    VisionTower,
    flattened,
    normalized,
    patches_of,
    tower_heads,
)
from headrace.models.vision.passes import PASS_ROWS, Encoding, Integers, Passes

_EPS: Final = 1e-6
_EMBED: Final = "visual.patch_embed.proj"


class _VisionRope(Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, Meta(gt=0)] = 10000.0


class _Vision(Struct, frozen=True):
    depth: Positive = 32
    hidden_size: Positive = 3584
    hidden_act: Literal["silu", "swish"] = "silu"
    intermediate_size: Positive = 3420
    num_heads: Positive = 16
    in_channels: Literal[3] = 3
    patch_size: Positive = 14
    spatial_merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    window_size: Positive = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    rope_parameters: _VisionRope | None = None

    @property
    def heads(self) -> Heads:
        return tower_heads(self.hidden_size, self.num_heads, 4)


class _Sections(Struct, frozen=True):
    mrope_section: tuple[Annotated[int, Meta(ge=0)], ...] = (16, 24, 24)
    mrope_interleaved: Literal[False] = False


class _Area(Struct, frozen=True):
    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class _Preprocessor(Preprocessor, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 3
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)
    do_resize: Literal[True] = True
    size: _Area = _Area()
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    patch_size: Positive = 14
    temporal_patch_size: Positive = 2
    merge_size: Positive = 2


class Qwen25Vl(Qwen2, frozen=True, kw_only=True):
    model_type = "qwen2_5_vl"
    overflows_float16 = True
    preprocessor_fields = _Preprocessor

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    max_window_layers: int = 80
    vision_config: _Vision = _Vision()
    image_token_id: Annotated[int, Meta(ge=0)] = 151655

    @property
    def rotary_axes(self) -> Integers:
        sections = convert(self.rope_scaling, _Sections, "rope_scaling").mrope_section
        if sum(sections) != self.heads.size // 2:
            raise LaunchError(f"mrope_section {list(sections)} must add up to half of head_dim {self.heads.size}")
        return np.repeat(np.arange(len(sections), dtype=np.int32) % 3, sections)

    def pieces(self, name: str, shape: Shape) -> list[Piece]:
        name = name.removeprefix("model.") if name.startswith("model.visual.") else name
        return [flattened(name, shape)] if name == f"{_EMBED}.weight" else super().pieces(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        given, vision = convert(preprocessor, _Preprocessor, origin), self.vision_config
        patch, frames, merge = vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size
        if (given.patch_size, given.temporal_patch_size, given.merge_size) != (patch, frames, merge):
            raise LaunchError(f"{origin}: patch_size, temporal_patch_size or merge_size differs from vision_config's")
        if vision.window_size < patch * merge:
            raise LaunchError(f"vision_config: window_size {vision.window_size} holds no whole token")
        layout = DynamicResolutionLayout(
            given.min_pixels or given.size.shortest_edge, given.max_pixels or given.size.longest_edge, frames
        )
        return given.info(self.image_token_id, layout, patch, merge)

    def build_tower(self, weights: Weights, info: ImageInfo, most_tokens: int) -> VisionTower:
        assert isinstance(info.layout, DynamicResolutionLayout)
        tokens = -(-max(info.layout.min_pixels, info.layout.max_pixels) // info.cell**2)
        # Rounding can add a row and a column, and a row can be 200 times as long as a column.
        return _Tower(self, weights, info, min(tokens + 15 * (math.isqrt(tokens) + 1), most_tokens))


class _Tower:
    def __init__(self, config: Qwen25Vl, weights: Weights, info: ImageInfo, most_tokens: int) -> None:
        vision, ops = config.vision_config, weights.embedding_ops
        width, pixels = vision.hidden_size, 3 * vision.temporal_patch_size * info.patch**2
        merged, pairs = width * info.merge**2, vision.heads.size // 4
        self._vision, self._info = vision, info
        passes = Passes(vision.heads, most_tokens * info.merge**2)
        self.passes = (passes,)

        embed = weights.linear({_EMBED: width}, pixels, role="exact")
        self._embed = passes.stage(lambda context: embed(ops.given_rows(context, pixels)), pixels * width)
        theta = (vision.rope_parameters or _VisionRope()).rope_theta
        frequencies = 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / pairs)
        rotary = ops.rotary(np.tile(frequencies, 2), 1.0, np.repeat(np.array([1, 2], np.int32), pairs))
        self._layers = [
            _block(vision, weights, f"visual.blocks.{layer}", rotary).add_to(passes, ops)
            for layer in range(vision.depth)
        ]
        norm = weights.norm("visual.merger.ln_q", width, _EPS)
        self._norm = passes.stage(lambda context: ops.rms_norm(ops.given_rows(context, width), norm), width)
        up = weights.linear({"visual.merger.mlp.0": merged}, merged, bias=True, role="exact")
        down = weights.linear({"visual.merger.mlp.2": config.hidden_size}, merged, bias=True, role="exact")

        def merge(context: Context) -> Tensor:
            return down(ops.activate(up(ops.given_rows(context, merged)), "gelu"))

        self._merge = passes.stage(merge, merged * (merged + config.hidden_size))

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Patches go token by token, and tokens window by window, so that a window's rows are neighbours."""
        vision, info, (passes,) = self._vision, self._info, self.passes
        merge, columns, window = info.merge, mm_item.width // info.cell, vision.window_size // info.cell
        down, across = np.divmod(np.arange(mm_item.length), columns)
        windows = down // window * columns + across // window
        order = np.argsort(windows, kind="stable")
        bounds = [0, *(np.cumsum(np.unique_counts(windows).counts) * merge**2).tolist()]
        inner_down, inner_across = np.divmod(np.arange(merge**2), merge)
        down = (down[order, None] * merge + inner_down).ravel()
        across = (across[order, None] * merge + inner_across).ravel()
        positions = np.array([np.zeros_like(down), down, across], np.int32)

        patches, pieces = patches_of(mm_item, info.patch)[down, across], []
        for start in range(0, len(patches), PASS_ROWS):
            frames = normalized(patches[start : start + PASS_ROWS], info).repeat(vision.temporal_patch_size, axis=1)
            pieces.append((yield from passes.each_row(self._embed, frames.reshape(len(frames), -1))))
        x = np.concatenate(pieces)
        del pieces
        for index, layer in enumerate(self._layers):
            x = yield from passes.attend(
                layer, x, [0, len(x)] if index in vision.fullatt_block_indexes else bounds, positions
            )
        x = yield from passes.each_row(self._norm, x)
        x = yield from passes.each_row(self._merge, x.reshape(mm_item.length, -1))
        return x[np.argsort(order)]


def _block(vision: _Vision, weights: Weights, at: str, rotary: Rotary) -> Block:
    ops, width, inner = weights.ops, vision.hidden_size, vision.intermediate_size
    linear = partial(weights.linear, bias=True, role="exact")
    first, second = (weights.norm(f"{at}.norm{index}", width, _EPS) for index in (1, 2))
    up = weights.gated_linear(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj", inner, width, bias=True, role="exact")
    down = linear({f"{at}.mlp.down_proj": width}, inner)
    return Block(
        rotary=rotary,
        norm=lambda x: ops.rms_norm(x, first),
        qkv=linear({f"{at}.attn.qkv": 3 * width}, width),
        output=linear({f"{at}.attn.proj": width}, width),
        mlp=lambda x: down(up.gated(ops.rms_norm(x, second), "silu"), residual=x),
        mlp_products=3 * width * inner,
    )
