"""Qwen2.5-VL: Qwen2 with M-RoPE, and a vision encoder that takes images at their own resolution."""

import math
from functools import partial
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, HeadShape, Rotary, Tensor
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import DynamicResolutionLayout, ImageInfo, MultiModalItem
from headrace.formats.checkpoint_json import convert
from headrace.models.architecture import Epsilon
from headrace.models.families.qwen import Qwen2
from headrace.models.vision.chunking import CHUNK_ROWS, Encoding, IntArray, StageGroup
from headrace.models.vision.encoder import (
    Channels,
    EncoderBlock,
    ImageProcessorConfig,
    VisionModel,
    extract_patches,
    map_to_matrix,
    normalize_patches,
    vision_heads,
)
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape
from headrace.utils.integers import ceil_div

_EPS: Final = 1e-6
_PATCH_EMBED: Final = "visual.patch_embed.proj"


class _VisionRopeConfig(Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, Meta(gt=0)] = 10000.0


class _VisionConfig(Struct, frozen=True):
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
    rope_parameters: _VisionRopeConfig | None = None

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_heads, 4)


class _MropeConfig(Struct, frozen=True):
    mrope_section: tuple[Annotated[int, Meta(ge=0)], ...] = (16, 24, 24)
    mrope_interleaved: Literal[False] = False


class _PixelLimits(Struct, frozen=True):
    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class _ImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
    resample: Annotated[int, Meta(ge=0, le=5)] = 3
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)
    do_resize: Literal[True] = True
    size: _PixelLimits = _PixelLimits()
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    patch_size: Positive = 14
    temporal_patch_size: Positive = 2
    merge_size: Positive = 2


class Qwen25Vl(Qwen2, frozen=True, kw_only=True):
    """Qwen2.5-VL. Its decoder is Qwen2's, with M-RoPE positions for time, height and width."""

    model_type = "qwen2_5_vl"
    overflows_float16 = True
    image_processor_class = _ImageProcessorConfig

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: float | None = 1e6
    max_window_layers: int = 80
    vision_config: _VisionConfig = _VisionConfig()
    image_token_id: Annotated[int, Meta(ge=0)] = 151655

    @property
    def mrope_axes(self) -> IntArray:
        sections = convert(self.rope_scaling, _MropeConfig, "rope_scaling").mrope_section
        if sum(sections) != self.heads.size // 2:
            raise LaunchError(f"mrope_section {list(sections)} must add up to half of head_dim {self.heads.size}")
        return np.repeat(np.arange(len(sections), dtype=np.int32) % 3, sections)

    def map_weights(self, name: str, shape: Shape) -> list[MappedTensor]:
        name = name.removeprefix("model.") if name.startswith("model.visual.") else name
        return [map_to_matrix(name, shape)] if name == f"{_PATCH_EMBED}.weight" else super().map_weights(name, shape)

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        settings, vision = convert(preprocessor, _ImageProcessorConfig, origin), self.vision_config
        patch, frames, merge = vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size
        if (settings.patch_size, settings.temporal_patch_size, settings.merge_size) != (patch, frames, merge):
            raise LaunchError(f"{origin}: patch_size, temporal_patch_size or merge_size differs from vision_config's")
        if vision.window_size < patch * merge:
            raise LaunchError(f"vision_config: window_size {vision.window_size} holds no whole token")
        layout = DynamicResolutionLayout(
            settings.min_pixels or settings.size.shortest_edge,
            settings.max_pixels or settings.size.longest_edge,
            frames,
        )
        return settings.info(self.image_token_id, layout, patch, merge)

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        assert isinstance(info.layout, DynamicResolutionLayout)
        tokens = ceil_div(max(info.layout.min_pixels, info.layout.max_pixels), info.cell**2)
        # Resizing rounds an image's sides to whole tokens, which can add one row and one column of tokens. Even at the
        # largest aspect ratio that is accepted, 200, those are fewer than 15 * sqrt(tokens) extra tokens.
        return _QwenVisionModel(self, weights, info, min(tokens + 15 * (math.isqrt(tokens) + 1), max_tokens))


class _QwenVisionModel:
    """A ViT with 2-D RoPE, in which most layers attend within square windows and a few attend to the whole image.

    At the end, an MLP merges each square of `merge_size` x `merge_size` patches into one token.
    """

    def __init__(self, config: Qwen25Vl, weights: Weights, info: ImageInfo, max_tokens: int) -> None:
        vision, ops = config.vision_config, weights.embedding_ops
        hidden, patch_values = vision.hidden_size, 3 * vision.temporal_patch_size * info.patch_size**2
        merged_size, pairs = hidden * info.merge_size**2, vision.heads.size // 4
        self._vision, self._info = vision, info
        stages = StageGroup(vision.heads, max_tokens * info.merge_size**2)
        self.stage_groups = (stages,)

        embed = weights.linear({_PATCH_EMBED: hidden}, patch_values, role="unquantized")
        self._patch_embed = stages.add_stage(
            lambda context: embed(ops.input_embeddings(context, patch_values)), patch_values * hidden
        )
        theta = (vision.rope_parameters or _VisionRopeConfig()).rope_theta
        inv_freq = 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / pairs)
        # The first half of the rotary pairs encodes a patch's row (axis 1), and the second half its column (axis 2).
        rotary = ops.rotary(np.tile(inv_freq, 2), 1.0, np.repeat(np.array([1, 2], np.int32), pairs))
        self._layers = [
            _load_block(vision, weights, f"visual.blocks.{layer}", rotary).add_to(stages, ops)
            for layer in range(vision.depth)
        ]
        norm = weights.norm("visual.merger.ln_q", hidden, _EPS)
        self._norm = stages.add_stage(lambda context: ops.rms_norm(ops.input_embeddings(context, hidden), norm), hidden)
        up = weights.linear({"visual.merger.mlp.0": merged_size}, merged_size, bias=True, role="unquantized")
        down = weights.linear({"visual.merger.mlp.2": config.hidden_size}, merged_size, bias=True, role="unquantized")

        def merge(context: Context) -> Tensor:
            return down(ops.activate(up(ops.input_embeddings(context, merged_size)), "gelu"))

        self._merger = stages.add_stage(merge, merged_size * (merged_size + config.hidden_size))

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Encodes one image, and returns its tokens' embeddings in row-major order.

        The patches are first reordered, so that the patches of each merged token are adjacent, and so are the tokens of
        each attention window. Each window is then one contiguous sequence for the attention kernel.
        """
        vision, info, (stages,) = self._vision, self._info, self.stage_groups
        merge, columns, window = info.merge_size, mm_item.width // info.cell, vision.window_size // info.cell
        # Sort the merged tokens by the attention window that each falls in.
        row, column = np.divmod(np.arange(mm_item.length), columns)
        window_ids = row // window * columns + column // window
        order = np.argsort(window_ids, kind="stable")
        cu_window_seqlens = [0, *(np.cumsum(np.unique_counts(window_ids).counts) * merge**2).tolist()]
        # Expand each token into its patches. From here on, `row` and `column` count patches.
        row_in_token, column_in_token = np.divmod(np.arange(merge**2), merge)
        row = (row[order, None] * merge + row_in_token).ravel()
        column = (column[order, None] * merge + column_in_token).ravel()
        positions = np.array([np.zeros_like(row), row, column], np.int32)  # [3 (time, height, width), patches]

        patches, outputs = extract_patches(mm_item, info.patch_size)[row, column], []
        for start in range(0, len(patches), CHUNK_ROWS):
            frame = normalize_patches(patches[start : start + CHUNK_ROWS], info)
            # The patch embedding expects a video clip, so repeat the still image for each frame.
            frames = frame.repeat(vision.temporal_patch_size, axis=1)
            outputs.append((yield from stages.run_rowwise(self._patch_embed, frames.reshape(len(frames), -1))))
        x = np.concatenate(outputs)
        del outputs
        for index, layer in enumerate(self._layers):
            x = yield from stages.run_attention(
                layer, x, [0, len(x)] if index in vision.fullatt_block_indexes else cu_window_seqlens, positions
            )
        x = yield from stages.run_rowwise(self._norm, x)
        x = yield from stages.run_rowwise(self._merger, x.reshape(mm_item.length, -1))
        return x[np.argsort(order)]  # restores the tokens' row-major order


def _load_block(vision: _VisionConfig, weights: Weights, prefix: str, rotary: Rotary) -> EncoderBlock:
    ops, hidden, intermediate = weights.ops, vision.hidden_size, vision.intermediate_size
    linear = partial(weights.linear, bias=True, role="unquantized")
    norm1, norm2 = (weights.norm(f"{prefix}.norm{index}", hidden, _EPS) for index in (1, 2))
    up = weights.gated_linear(
        f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj", intermediate, hidden, bias=True, role="unquantized"
    )
    down = linear({f"{prefix}.mlp.down_proj": hidden}, intermediate)
    return EncoderBlock(
        rotary=rotary,
        norm=lambda x: ops.rms_norm(x, norm1),
        qkv=linear({f"{prefix}.attn.qkv": 3 * hidden}, hidden),
        output=linear({f"{prefix}.attn.proj": hidden}, hidden),
        mlp=lambda x: down(up.gated(ops.rms_norm(x, norm2), "silu"), residual=x),
        mlp_macs=3 * hidden * intermediate,
    )
