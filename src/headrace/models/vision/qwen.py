"""The vision encoders of the Qwen models, which take an image at its own resolution.

Each is a ViT with 2-D RoPE, followed by a *merger*: an MLP that turns each square of `spatial_merge_size` x
`spatial_merge_size` patches into one token of the decoder's width.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, HeadShape, Rotary, Tensor, UngatedActivation
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import DynamicResolutionLayout, ImageInfo, MultiModalItem
from headrace.formats.checkpoint_json import convert
from headrace.models.vision.chunking import CHUNK_ROWS, Encoding, FloatArray, IntArray, StageGroup
from headrace.models.vision.encoder import (
    Channels,
    EncoderBlock,
    ImageProcessorConfig,
    add_rowwise_stage,
    extract_patches,
    map_to_matrix,
    normalize_patches,
    vision_heads,
)
from headrace.models.vision.grids import sample_bilinear
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape
from headrace.utils.integers import ceil_div

VISION_PREFIX: Final = "visual."
NORM_EPS: Final = 1e-6

_PATCH_EMBED: Final = "visual.patch_embed.proj"
_ACTIVATIONS: Final[dict[str, UngatedActivation]] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "quick_gelu": "quick_gelu",
}


class _PixelLimits(Struct, frozen=True):
    """Despite their names, these limit an image's area."""

    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class QwenImageProcessorConfig(ImageProcessorConfig, frozen=True, kw_only=True):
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


class _VisionRopeConfig(Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, Meta(gt=0)] = 10000.0


class QwenVisionConfig(Struct, frozen=True, kw_only=True):
    """The fields that every Qwen model's `vision_config` has."""

    has_patch_bias: ClassVar[bool] = False

    depth: Annotated[int, Meta(ge=1, le=4096)] = 32
    hidden_size: Positive = 3584
    intermediate_size: Positive = 3420
    num_heads: Positive = 16
    in_channels: Literal[3] = 3
    patch_size: Positive = 14
    spatial_merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    rope_parameters: _VisionRopeConfig | None = None

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_heads, 4)

    def image_info(self, placeholder: int, preprocessor: dict[str, Any], origin: str) -> ImageInfo:
        settings = convert(preprocessor, QwenImageProcessorConfig, origin)
        patch, frames, merge = self.patch_size, self.temporal_patch_size, self.spatial_merge_size
        if (settings.patch_size, settings.temporal_patch_size, settings.merge_size) != (patch, frames, merge):
            raise LaunchError(f"{origin}: patch_size, temporal_patch_size or merge_size differs from vision_config's")
        layout = DynamicResolutionLayout(
            settings.min_pixels or settings.size.shortest_edge,
            settings.max_pixels or settings.size.longest_edge,
            frames,
        )
        return settings.info(placeholder, layout, patch, merge)


class Qwen3VisionConfig(QwenVisionConfig, frozen=True, kw_only=True):
    has_patch_bias = True

    depth: Annotated[int, Meta(ge=1, le=4096)] = 27
    hidden_size: Positive = 1152
    hidden_act: Literal["gelu_pytorch_tanh", "gelu", "quick_gelu"] = "gelu_pytorch_tanh"
    intermediate_size: Positive = 4304
    patch_size: Positive = 16
    num_position_embeddings: Annotated[int, Meta(ge=0)] = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def __post_init__(self) -> None:
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError(f"num_position_embeddings {self.num_position_embeddings} is not a square")
        indexes = list(self.deepstack_visual_indexes)
        if indexes != [layer for layer in range(self.depth) if layer in indexes]:
            raise ValueError(f"deepstack_visual_indexes {indexes} must ascend, and be below depth {self.depth}")


def map_vision_tensor(name: str, shape: Shape) -> list[MappedTensor]:
    """Maps a tensor of the vision encoder, with or without a "model." prefix. Any other tensor gives an empty list."""
    if not (name := name.removeprefix("model.")).startswith(VISION_PREFIX):
        return []
    return [map_to_matrix(name, shape) if name == f"{_PATCH_EMBED}.weight" else MappedTensor(name, shape)]


class QwenVit:
    """The patch embedding and the transformer layers. `load_block` loads a layer, given its prefix and its RoPE."""

    def __init__(
        self,
        vision: QwenVisionConfig,
        weights: Weights,
        info: ImageInfo,
        max_tokens: int,
        load_block: Callable[[str, Rotary], EncoderBlock],
    ) -> None:
        ops, hidden, pairs = weights.embedding_ops, vision.hidden_size, vision.heads.size // 4
        self._frames, self._info = vision.temporal_patch_size, info
        self.stages: Final = StageGroup(vision.heads, min(_max_image_tokens(info), max_tokens) * info.merge_size**2)
        patch_values = 3 * self._frames * info.patch_size**2
        embed = weights.linear({_PATCH_EMBED: hidden}, patch_values, vision.has_patch_bias, role="unquantized")
        self._patch_embed = add_rowwise_stage(self.stages, ops, embed, patch_values, hidden)
        theta = (vision.rope_parameters or _VisionRopeConfig()).rope_theta
        inv_freq = 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / pairs)
        # The first half of the rotary pairs encodes a patch's row (axis 1), and the second half its column (axis 2).
        rotary = ops.rotary(np.tile(inv_freq, 2), 1.0, np.repeat(np.array([1, 2], np.int32), pairs))
        self.layers: Final = [
            load_block(f"visual.blocks.{layer}", rotary).add_to(self.stages, ops) for layer in range(vision.depth)
        ]

    def patch_positions(self, token_rows: IntArray, token_columns: IntArray) -> IntArray:
        """Returns the positions of the given tokens' patches, token by token: [3 (time, row, column), patches]."""
        merge = self._info.merge_size
        row_in_token, column_in_token = np.divmod(np.arange(merge**2), merge)
        rows = (token_rows[:, None] * merge + row_in_token).ravel()
        columns = (token_columns[:, None] * merge + column_in_token).ravel()
        return np.array([np.zeros_like(rows), rows, columns], np.int32)

    def embed_patches(self, mm_item: MultiModalItem, positions: IntArray) -> Encoding:
        """Returns the embeddings of the patches at `positions`, [patches, hidden]."""
        patches, outputs = extract_patches(mm_item, self._info.patch_size)[positions[1], positions[2]], []
        for start in range(0, len(patches), CHUNK_ROWS):
            frame = normalize_patches(patches[start : start + CHUNK_ROWS], self._info)
            # The patch embedding expects a video clip, so repeat the still image for each frame.
            frames = frame.repeat(self._frames, axis=1)
            outputs.append((yield from self.stages.run_rowwise(self._patch_embed, frames.reshape(len(frames), -1))))
        return np.concatenate(outputs)


def _max_image_tokens(info: ImageInfo) -> int:
    assert isinstance(info.layout, DynamicResolutionLayout)
    tokens = ceil_div(max(info.layout.min_pixels, info.layout.max_pixels), info.cell**2)
    # Resizing rounds an image's sides to whole tokens, which can add one row and one column of tokens. Even at the
    # largest aspect ratio that is accepted, 200, those are fewer than 15 * sqrt(tokens) extra tokens.
    return tokens + 15 * (math.isqrt(tokens) + 1)


class Merger:
    """A norm and an MLP, which turn each token's adjacent patches into its embedding.

    `norm` takes rows of `norm_size` values, which is the size of either one patch or all of a token's patches. `mlp`
    names the two linear layers.
    """

    def __init__(
        self,
        stages: StageGroup,
        weights: Weights,
        norm: Callable[[Tensor], Tensor],
        norm_size: int,
        mlp: tuple[str, str],
        inputs: int,
        outputs: int,
    ) -> None:
        ops, linear = weights.embedding_ops, partial(weights.linear, inputs=inputs, bias=True, role="unquantized")
        up, down = linear({mlp[0]: inputs}), linear({mlp[1]: outputs})

        def forward(context: Context) -> Tensor:
            return down(ops.activate(up(ops.input_embeddings(context, inputs)), "gelu"))

        self._stages, self._norm_size, self._inputs = stages, norm_size, inputs
        self._norm = add_rowwise_stage(stages, ops, norm, norm_size, 1)
        self._mlp = stages.add_stage(forward, inputs * (inputs + outputs))

    def merge(self, x: FloatArray) -> Encoding:
        """Maps [patches, hidden] to [tokens, outputs], and leaves `x` unchanged."""
        x = yield from self._stages.run_rowwise(self._norm, x.reshape(-1, self._norm_size))
        return (yield from self._stages.run_rowwise(self._mlp, x.reshape(-1, self._inputs)))


class Qwen3VisionModel:
    """The encoder of Qwen3-VL and Qwen3.5, in which every layer attends to the whole image.

    A learned grid of position embeddings is stretched over the image. With DeepStack, some intermediate layers have a
    merger of their own, whose output the decoder adds to its early layers. Without either, this is Qwen2-VL's encoder.
    """

    def __init__(
        self, vision: Qwen3VisionConfig, weights: Weights, info: ImageInfo, max_tokens: int, output_size: int
    ) -> None:
        self._ops, self._vision, self._info, self._output_size = weights.embedding_ops, vision, info, output_size
        self._vit = QwenVit(vision, weights, info, max_tokens, partial(_load_block, vision, weights))
        self.stage_groups = (self._vit.stages,)
        hidden, merged_size = vision.hidden_size, vision.hidden_size * info.merge_size**2
        self._position_embedding = (
            weights.linear({"visual.pos_embed": vision.num_position_embeddings}, hidden, role="unquantized").weight
            if vision.num_position_embeddings
            else None
        )

        def load_merger(prefix: str, norm_size: int) -> Merger:
            norm = partial(self._ops.layer_norm, norm=weights.layer_norm(f"{prefix}.norm", norm_size, NORM_EPS))
            mlp = f"{prefix}.linear_fc1", f"{prefix}.linear_fc2"
            return Merger(self._vit.stages, weights, norm, norm_size, mlp, merged_size, output_size)

        self._merger = load_merger("visual.merger", hidden)
        self._deepstack_mergers = [
            load_merger(f"visual.deepstack_merger_list.{level}", merged_size)
            for level in range(len(vision.deepstack_visual_indexes))
        ]

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Returns a row for each token, in row-major order: its embedding, and then its DeepStack features."""
        vit, deepstack_layers = self._vit, self._vision.deepstack_visual_indexes
        tokens = np.arange(mm_item.length, dtype=np.int32)
        positions = vit.patch_positions(*np.divmod(tokens, mm_item.width // self._info.cell))
        x = yield from vit.embed_patches(mm_item, positions)
        self._add_position_embeddings(x, positions)
        output = np.empty((mm_item.length, 1 + len(deepstack_layers), self._output_size), np.float32)
        for index, layer in enumerate(vit.layers):
            x = yield from vit.stages.run_attention(layer, x, [0, len(x)], positions)
            if index in deepstack_layers:
                level = deepstack_layers.index(index)
                output[:, 1 + level] = yield from self._deepstack_mergers[level].merge(x)
        output[:, 0] = yield from self._merger.merge(x)
        return output.reshape(mm_item.length, -1)

    def _add_position_embeddings(self, x: FloatArray, positions: IntArray) -> None:
        if self._position_embedding is None:
            return
        table = self._ops.read_rows(self._position_embedding, 0, self._vision.num_position_embeddings)
        # The image's corner patches fall on the corners of the learned grid.
        coordinates = positions[1:] / np.maximum(positions[1:].max(axis=1, keepdims=True), 1)
        for start in range(0, len(x), CHUNK_ROWS):
            x[start : start + CHUNK_ROWS] += sample_bilinear(table, coordinates[:, start : start + CHUNK_ROWS])


def _load_block(vision: Qwen3VisionConfig, weights: Weights, prefix: str, rotary: Rotary) -> EncoderBlock:
    ops, hidden, intermediate = weights.embedding_ops, vision.hidden_size, vision.intermediate_size
    linear, activation = partial(weights.linear, bias=True, role="unquantized"), _ACTIVATIONS[vision.hidden_act]
    norm1, norm2 = (weights.layer_norm(f"{prefix}.norm{index}", hidden, NORM_EPS) for index in (1, 2))
    up = linear({f"{prefix}.mlp.linear_fc1": intermediate}, hidden)
    down = linear({f"{prefix}.mlp.linear_fc2": hidden}, intermediate)
    return EncoderBlock(
        rotary=rotary,
        norm=lambda x: ops.layer_norm(x, norm1),
        qkv=linear({f"{prefix}.attn.qkv": 3 * hidden}, hidden),
        output=linear({f"{prefix}.attn.proj": hidden}, hidden),
        mlp=lambda x: down(ops.activate(up(ops.layer_norm(x, norm2)), activation), residual=x),
        mlp_macs=2 * hidden * intermediate,
    )
