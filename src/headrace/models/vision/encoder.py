"""What a family that reads images must provide, and the parts that its towers share."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, Protocol, runtime_checkable

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, EncoderOps, Heads, Rotary, Tensor, UngatedActivation
from headrace.backends.quantized import dense
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, ImageLayout, MultiModalItem
from headrace.formats.checkpoint_json import read_object, unknown_keys
from headrace.models.loading.tensors import absence
from headrace.models.loading.weight_mapping import Piece, Shape
from headrace.models.loading.weights import Linear, Weights
from headrace.models.vision.passes import Encoding, Layer, Passes, Rows, Stage

logger = logging.getLogger(__name__)

Channels = float | tuple[float, float, float]

PREPROCESSOR_FILES: Final = ("processor_config.json", "preprocessor_config.json")
_WHOLE: Final = slice(None)


class VisionTower(Protocol):
    @property
    def passes(self) -> Sequence[Passes]: ...

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        """Gives a row for each of the picture's tokens."""


@runtime_checkable
class MultiModalModel(Protocol):
    """An `Architecture` with a tower."""

    @property
    def preprocessor_fields(self) -> "type[Preprocessor]": ...

    def image_info(self, preprocessor: dict[str, Any], origin: str) -> ImageInfo: ...

    def build_tower(self, weights: Weights, info: ImageInfo, most_tokens: int) -> VisionTower:
        """No picture that has more than `most_tokens` will come."""


class Preprocessor(Struct, frozen=True, kw_only=True):
    """What every `preprocessor_config.json` has. A family adds its own fields and defaults."""

    may_be_flat: ClassVar[bool] = False  # `processor_config.json` may have the fields at its top, and be the only file

    resample: Annotated[int, Meta(ge=0, le=5)]
    image_mean: Channels
    image_std: Channels
    do_rescale: bool = True
    rescale_factor: Annotated[float, Meta(gt=0)] = 1 / 255
    do_normalize: bool = True
    do_center_crop: Literal[False] = False

    def info(self, placeholder: int, layout: ImageLayout, patch: int, merge: int) -> ImageInfo:
        given = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        mean, deviation = (np.broadcast_to(each, 3) for each in given)
        if not (deviation > 0).all():
            raise LaunchError(f"image_std must be positive, not {self.image_std}")
        scale = (self.rescale_factor if self.do_rescale else 1.0) / deviation
        return ImageInfo(
            placeholder=placeholder,
            layout=layout,
            patch=patch,
            merge=merge,
            resample=self.resample,
            scale=tuple(scale.tolist()),
            offset=tuple((-mean / deviation).tolist()),
        )


def read_image_info(family: MultiModalModel, folder: Path, process_config: dict[str, Any]) -> ImageInfo:
    """transformers now saves the settings inside `processor_config.json`, and prefers those."""
    overrides = process_config.get("image") or {}
    if not isinstance(overrides, dict) or process_config.keys() - {"image", "video", "audio"}:
        raise LaunchError('--mm-process-config must look like {"image": {"max_pixels": 1000000}}')
    for key in unknown_keys(overrides, family.preprocessor_fields):
        known = ", ".join(family.preprocessor_fields.__struct_fields__)
        logger.warning("--mm-process-config: %r has no effect on this model, which reads %s", key, known)
    path, older = (folder / name for name in PREPROCESSOR_FILES)
    fields = read_object(path).get("image_processor") if path.is_file() else None
    if not isinstance(fields, dict):
        flat = family.preprocessor_fields.may_be_flat and path.is_file() and not older.is_file()
        path = path if flat else older
        if not path.is_file():
            raise absence(folder, path.name)
        fields = read_object(path)
    return family.image_info(fields | overrides, f"{path} with --mm-process-config" if overrides else str(path))


def patches_of(mm_item: MultiModalItem, patch: int, across: slice = _WHOLE) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """As `[rows, columns, channels, pixels]`. A margin that fills no patch is left out."""
    pixels = np.frombuffer(mm_item.pixels, np.uint8).reshape(mm_item.height, mm_item.width, 3)[:, across]
    rows, columns = (side // patch for side in pixels.shape[:2])
    grid = pixels[: rows * patch, : columns * patch].reshape(rows, patch, columns, patch, 3)
    return grid.transpose(0, 2, 4, 1, 3).reshape(rows, columns, 3, patch * patch)


def normalized(patches: np.ndarray[Any, np.dtype[np.uint8]], info: ImageInfo) -> Rows:
    """Of patches as `[patches, channels, pixels]`."""
    scale, offset = (np.array(each, np.float32)[:, None] for each in (info.scale, info.offset))
    return patches * scale + offset


class Block(Struct, frozen=True, kw_only=True):
    """A pre-norm layer with two-way attention."""

    rotary: Rotary
    norm: Callable[[Tensor], Tensor]
    qkv: Linear
    output: Linear
    mlp: Callable[[Tensor], Tensor]  # with its norm and its residual
    mlp_products: int

    def add_to(self, passes: Passes, ops: EncoderOps) -> Layer:
        heads = passes.kv.heads
        width = heads.query * heads.size

        def queries(context: Context, x: Tensor) -> Tensor:
            return ops.rope_store(context, self.qkv(self.norm(x)), 0, heads, self.rotary)

        def whole(context: Context) -> Tensor:
            x = ops.given_rows(context, width)
            attended = ops.two_way_attention(context, queries(context, x), 0, heads, heads.size**-0.5)
            return self.mlp(self.output(attended, residual=x))

        return Layer(
            passes.stage(whole, 4 * width**2 + self.mlp_products, attends=True),
            passes.stage(lambda context: queries(context, ops.given_rows(context, width)), 3 * width**2),
        )


def clip_block(weights: Weights, at: str, width: int, inner: int, eps: float, curve: UngatedActivation) -> Block:
    """As in CLIP and SigLIP."""
    ops, linear = weights.embedding_ops, partial(weights.linear, bias=True, role="exact")
    first, second = (weights.layer_norm(f"{at}.layer_norm{index}", width, eps) for index in (1, 2))
    up, down = linear({f"{at}.mlp.fc1": inner}, width), linear({f"{at}.mlp.fc2": width}, inner)
    return Block(
        rotary=ops.rotary(np.zeros(1, np.float32), 1.0),
        norm=lambda x: ops.layer_norm(x, first),
        qkv=linear({f"{at}.self_attn.{part}_proj": width for part in "qkv"}, width),
        output=linear({f"{at}.self_attn.out_proj": width}, width),
        mlp=lambda x: down(ops.activate(up(ops.layer_norm(x, second)), curve), residual=x),
        mlp_products=2 * width * inner,
    )


def row_stage(passes: Passes, ops: EncoderOps, function: Callable[[Tensor], Tensor], inputs: int, uses: int) -> Stage:
    """For `Passes.each_row`. Each of a row's `inputs` is multiplied `uses` times."""
    return passes.stage(lambda context: function(ops.given_rows(context, inputs)), inputs * uses)


def flattened(name: str, shape: Shape, outer: int = 1) -> Piece:
    """A matrix whose rows are the first `outer` axes. A convolution is such a one, over patches."""
    flat = (math.prod(shape[:outer]), math.prod(shape[outer:]))
    return Piece(name, flat, lambda values: dense(values).reshape(flat))


def tower_heads(width: int, count: int, multiple: int) -> Heads:
    if width % (count * multiple):
        raise LaunchError(
            f"vision_config: {count} heads do not divide hidden_size {width} into multiples of {multiple}"
        )
    return Heads(count, count, width // count)
