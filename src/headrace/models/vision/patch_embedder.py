"""The image input of Gemma 4's Unified models, which project raw pixels to tokens with no vision transformer."""

from typing import Final

from msgspec import Struct

from headrace.backends.ops import HeadShape, Tensor
from headrace.config.field_types import Positive
from headrace.core.errors import LaunchError
from headrace.core.multimodal import ImageInfo, MultiModalItem
from headrace.models.architecture import Epsilon
from headrace.models.vision.chunking import Encoding, StageGroup
from headrace.models.vision.encoder import add_rowwise_stage, extract_patches, normalize_patches
from headrace.models.vision.grid_positions import GridPositions, map_position_table
from headrace.models.weights.loader import Weights
from headrace.models.weights.mapping import MappedTensor, Shape

_PREFIX: Final = "model.vision_embedder"
_POSITIONS: Final = f"{_PREFIX}.pos_embedding"
_PROJECTION: Final = "model.embed_vision.embedding_projection"
_LAYER_NORM_EPS: Final = 1e-5
_UNUSED_HEADS: Final = HeadShape(1, 1, 16)  # a `StageGroup` needs a head shape, although no stage here has attention


class PatchEmbedderConfig(Struct, frozen=True):
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    mm_embed_dim: Positive = 3840
    mm_posemb_size: Positive = 1120
    output_proj_dims: Positive = 3840
    rms_norm_eps: Epsilon = 1e-6

    def check(self) -> None:
        if self.output_proj_dims != self.mm_embed_dim:
            raise LaunchError(f"vision_config: output_proj_dims must equal mm_embed_dim, which is {self.mm_embed_dim}")


def map_embedder_tensor(name: str, shape: Shape) -> list[MappedTensor]:
    """Maps a tensor to its published name. In memory, transformers keeps all of them under `embed_vision`."""
    name = name.replace(".multimodal_embedder.", ".")
    if not name.startswith(_PROJECTION):
        name = name.replace("model.embed_vision", _PREFIX)
    is_table = name == _POSITIONS and len(shape) == 3
    return map_position_table(name, shape, axis=1) if is_table else [MappedTensor(name, shape)]


class PatchEmbedder:
    """Turns each square of `ImageInfo.cell` pixels into one token, on its own."""

    def __init__(self, config: PatchEmbedderConfig, text_hidden: int, weights: Weights, info: ImageInfo) -> None:
        ops, width, cell_values = weights.embedding_ops, config.mm_embed_dim, 3 * info.cell**2
        stages = StageGroup(_UNUSED_HEADS, info.max_item_tokens)
        self._info, self.stage_groups = info, (stages,)
        pixel_norm, patch_norm, position_norm = (
            weights.layer_norm(f"{_PREFIX}.{name}", size, _LAYER_NORM_EPS)
            for name, size in (("patch_ln1", cell_values), ("patch_ln2", width), ("pos_norm", width))
        )
        dense = weights.linear({f"{_PREFIX}.patch_dense": width}, cell_values, bias=True, role="unquantized")
        projection = weights.linear({_PROJECTION: text_hidden}, width, role="unquantized")
        norm = weights.unweighted_norm(width, config.rms_norm_eps)

        def embed(pixels: Tensor) -> Tensor:
            return ops.layer_norm(dense(ops.layer_norm(pixels, pixel_norm)), patch_norm)

        def project(x: Tensor) -> Tensor:
            return projection(ops.rms_norm(ops.layer_norm(x, position_norm), norm))

        self._embed = add_rowwise_stage(stages, ops, embed, cell_values, width)
        self._positions = GridPositions(weights, _POSITIONS, config.mm_posemb_size, width)
        self._project = add_rowwise_stage(stages, ops, project, width, text_hidden)

    def encode(self, mm_item: MultiModalItem) -> Encoding:
        (stages,), cells = self.stage_groups, extract_patches(mm_item, self._info.cell)
        rows, columns = cells.shape[:2]
        pixels = normalize_patches(cells.reshape(rows * columns, 3, -1), self._info)
        x = yield from stages.run_rowwise(
            self._embed, pixels.swapaxes(1, 2).reshape(len(pixels), -1)
        )  # [y, x, channel]
        return (yield from stages.run_rowwise(self._project, x + self._positions.for_grid(rows, columns)))
