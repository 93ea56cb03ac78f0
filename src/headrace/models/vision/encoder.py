"""The interface of vision-language families, and the parts that their vision encoders share.

`chunking.py` explains the stages and chunks in which an encoder runs. An *item* is a `MultiModalItem`: an image, or a
part of an image that is encoded on its own. A *MAC* is one multiply-accumulate, the unit of a stage's cost.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Protocol, TypeGuard, runtime_checkable

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, EncoderOps, HeadShape, Rotary, Tensor, UngatedActivation
from headrace.backends.quantized import dequantize
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, ImageLayout, MultiModalItem
from headrace.formats.checkpoint_json import read_object, unknown_keys
from headrace.models.architecture import Architecture
from headrace.models.vision.chunking import AttentionStages, EncoderStage, Encoding, FloatArray, StageGroup
from headrace.models.weights.loader import LinearLayer, Weights
from headrace.models.weights.mapping import MappedTensor, Shape

logger = logging.getLogger(__name__)

Channels = float | tuple[float, float, float]
Resample = Annotated[int, Meta(ge=0, le=5)]  # Pillow's number for a filter

PREPROCESSOR_FILES: Final = ("processor_config.json", "preprocessor_config.json")
_ALL_COLUMNS: Final = slice(None)


class VisionModel(Protocol):
    @property
    def stage_groups(self) -> Sequence[StageGroup]: ...

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Encodes an item chunk by chunk. The generator returns a row of `InputEmbeddings` for each token."""


@runtime_checkable
class MultiModalModel(Protocol):
    """An `Architecture` that has a vision encoder."""

    @property
    def image_processor_class(self) -> "type[ImageProcessorConfig]": ...

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo: ...

    def build_vision_model(self, weights: Weights, info: ImageInfo, max_tokens: int) -> VisionModel:
        """Loads the vision encoder, sized for items of up to `max_tokens` tokens."""


def reads_images(architecture: Architecture) -> TypeGuard[MultiModalModel]:
    return isinstance(architecture, MultiModalModel) and not architecture.language_model_only


class ImageProcessorConfig(Struct, frozen=True, kw_only=True):
    """The fields of every `preprocessor_config.json`. A family adds its own fields and defaults."""

    # Whether `processor_config.json` may be the only file, with these fields at its top level.
    may_be_flat: ClassVar[bool] = False
    # Whether the defaults are those of the published checkpoints, so that a fine-tune needs neither file.
    may_be_absent: ClassVar[bool] = False

    resample: Resample
    image_mean: Channels
    image_std: Channels
    do_rescale: bool = True
    rescale_factor: Annotated[float, Meta(gt=0)] = 1 / 255
    do_normalize: bool = True
    do_center_crop: Literal[False] = False

    def info(self, placeholder: int, layout: ImageLayout, patch: int, merge: int) -> ImageInfo:
        mean_and_std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        mean, std = (np.broadcast_to(each, 3) for each in mean_and_std)
        if not (std > 0).all():
            raise LaunchError(f"image_std must be positive, not {self.image_std}")
        scale = (self.rescale_factor if self.do_rescale else 1.0) / std
        return ImageInfo(
            placeholder=placeholder,
            layout=layout,
            patch_size=patch,
            merge_size=merge,
            resample=self.resample,
            scale=tuple(scale.tolist()),
            offset=tuple((-mean / std).tolist()),
        )


class ImageProcessorFields(Struct, frozen=True):
    """The settings of a checkpoint's image processor, before they are validated."""

    fields: dict[str, Any]
    origin: Path  # the file that error messages cite


def read_image_processor(family: MultiModalModel, folder: Path) -> ImageProcessorFields:
    """As in transformers, `processor_config.json` takes precedence over `preprocessor_config.json`."""
    path, older = (folder / name for name in PREPROCESSOR_FILES)
    fields = read_object(path).get("image_processor") if path.is_file() else None
    if not isinstance(fields, dict):
        flat = family.image_processor_class.may_be_flat and path.is_file() and not older.is_file()
        path = path if flat else older
        if not path.is_file() and family.image_processor_class.may_be_absent:
            return ImageProcessorFields({}, path)
        if not path.is_file():
            raise LaunchError(
                f"{folder} has no {path.name}, which images need; to serve only text, add --language-model-only"
            )
        fields = read_object(path)
    return ImageProcessorFields(fields, path)


def make_image_info(family: MultiModalModel, saved: ImageProcessorFields, process_config: dict[str, Any]) -> ImageInfo:
    """Applies --mm-process-config to the checkpoint's settings, and validates the result."""
    overrides = process_config.get("image") or {}
    if not isinstance(overrides, dict) or process_config.keys() - {"image", "video", "audio"}:
        raise LaunchError('--mm-process-config must look like {"image": {"max_pixels": 1000000}}')
    for key in unknown_keys(overrides, family.image_processor_class):
        known = ", ".join(family.image_processor_class.__struct_fields__)
        logger.warning("--mm-process-config: %r has no effect on this model, which reads %s", key, known)
    origin = f"{saved.origin} with --mm-process-config" if overrides else str(saved.origin)
    return family.image_info(saved.fields | overrides, origin)


def extract_patches(
    mm_item: MultiModalItem, patch: int, column_span: slice = _ALL_COLUMNS
) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """Returns the item's patches, [rows, columns, channels, patch * patch]. Leftover edge pixels are dropped."""
    pixels = np.frombuffer(mm_item.pixels, np.uint8).reshape(mm_item.height, mm_item.width, 3)[:, column_span]
    rows, columns = (side // patch for side in pixels.shape[:2])
    grid = pixels[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
    # The transpose turns [row, y, column, x, channel] into [row, column, channel, y, x].
    return grid.transpose(0, 2, 4, 1, 3).reshape(rows, columns, 3, patch * patch)


def normalize_patches(patches: np.ndarray[Any, np.dtype[np.uint8]], info: ImageInfo) -> FloatArray:
    """Rescales and normalizes `patches`, [patches, channels, pixels]."""
    scale, offset = (np.array(each, np.float32)[:, None] for each in (info.scale, info.offset))
    return patches * scale + offset


def average_pool(x: FloatArray, columns: int, side: int) -> FloatArray:
    """Averages each square of `side` by `side` patches. `x` is a grid of `columns` columns, as [patches, width]."""
    squares = x.reshape(-1, side, columns // side, side, x.shape[1])
    pooled: FloatArray = squares.mean(axis=(1, 3))
    return pooled.reshape(-1, x.shape[1])


class EncoderBlock(Struct, frozen=True, kw_only=True):
    """A pre-norm transformer layer with bidirectional attention."""

    rotary: Rotary
    norm: Callable[[Tensor], Tensor]
    qkv: LinearLayer
    output: LinearLayer
    mlp: Callable[[Tensor], Tensor]  # the MLP, including its norm and its residual connection
    mlp_macs: int  # the MLP's multiply-accumulates per row

    def add_to(self, stages: StageGroup, ops: EncoderOps) -> AttentionStages:
        """Registers this layer's two stages with `stages`, and returns them."""
        heads = stages.heads
        hidden = heads.query * heads.size

        def queries(context: Context, x: Tensor) -> Tensor:
            return ops.rope_store(context, self.qkv(self.norm(x)), 0, heads, self.rotary)

        def forward(context: Context) -> Tensor:
            x = ops.input_embeddings(context, hidden)
            attended = ops.bidirectional_attention(context, queries(context, x), 0, heads, heads.size**-0.5)
            return self.mlp(self.output(attended, residual=x))

        return AttentionStages(
            stages.add_stage(forward, 4 * hidden**2 + self.mlp_macs, has_attention=True),
            stages.add_stage(lambda context: queries(context, ops.input_embeddings(context, hidden)), 3 * hidden**2),
        )


def load_clip_block(
    weights: Weights, prefix: str, hidden: int, intermediate: int, eps: float, activation: UngatedActivation
) -> EncoderBlock:
    """Loads an encoder layer of CLIP or SigLIP."""
    ops, linear = weights.embedding_ops, partial(weights.linear, bias=True, role="unquantized")
    norm1, norm2 = (weights.layer_norm(f"{prefix}.layer_norm{index}", hidden, eps) for index in (1, 2))
    up, down = linear({f"{prefix}.mlp.fc1": intermediate}, hidden), linear({f"{prefix}.mlp.fc2": hidden}, intermediate)
    return EncoderBlock(
        rotary=ops.rotary(np.zeros(1, np.float32), 1.0),  # a frequency of zero, because these models have no RoPE
        norm=lambda x: ops.layer_norm(x, norm1),
        qkv=linear({f"{prefix}.self_attn.{part}_proj": hidden for part in "qkv"}, hidden),
        output=linear({f"{prefix}.self_attn.out_proj": hidden}, hidden),
        mlp=lambda x: down(ops.activate(up(ops.layer_norm(x, norm2)), activation), residual=x),
        mlp_macs=2 * hidden * intermediate,
    )


def add_rowwise_stage(
    stages: StageGroup, ops: EncoderOps, function: Callable[[Tensor], Tensor], inputs: int, macs_per_input: int
) -> EncoderStage:
    """Adds `function` as a stage for `StageGroup.run_rowwise`. A row costs `inputs * macs_per_input` MACs."""
    return stages.add_stage(lambda context: function(ops.input_embeddings(context, inputs)), inputs * macs_per_input)


def map_to_matrix(name: str, shape: Shape, outer: int = 1) -> MappedTensor:
    """Maps a tensor to a matrix whose rows are its first `outer` axes. This makes a convolution a linear layer."""
    flat = (math.prod(shape[:outer]), math.prod(shape[outer:]))
    return MappedTensor(name, flat, lambda values: dequantize(values).reshape(flat))


def vision_heads(hidden: int, num_heads: int, multiple: int) -> HeadShape:
    if hidden % (num_heads * multiple):
        raise LaunchError(
            f"vision_config: {num_heads} heads do not divide hidden_size {hidden} into multiples of {multiple}"
        )
    return HeadShape(num_heads, num_heads, hidden // num_heads)
