"""The image encoder of Segment Anything (SAM), followed by two convolutions that each halve its resolution."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, EncoderOps, HeadShape, Tensor
from headrace.config.field_types import Positive
from headrace.models.architecture import Epsilon
from headrace.models.vision.chunking import AttentionStages, EncoderStage, Encoding, FloatArray, StageGroup
from headrace.models.vision.encoder import add_rowwise_stage, vision_heads
from headrace.models.vision.grids import im2col, resize_bicubic, window_partition, window_unpartition
from headrace.models.weights.loader import Weights
from headrace.utils.integers import ceil_div

PREFIX: Final = "model.sam_model"
DOWNSAMPLE: Final = 4  # the number of patches along the side of one output feature

_NECK_EPS: Final = 1e-6
# The value of the one-hot entries that `_RelPosAttention` appends to each key. All the values of a key share one
# quantization scale, so this is chosen to be about as large as a key's norm. The queries' bias entries are divided by
# it, so it cancels in the dot product.
_ONE_HOT: Final = 8.0


class SamConfig(Struct, frozen=True):
    hidden_size: Positive = 768
    output_channels: Positive = 256
    num_hidden_layers: Positive = 12
    num_attention_heads: Positive = 12
    num_channels: Literal[3] = 3
    image_size: Positive = 1024
    patch_size: Positive = 16
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: Epsilon = 1e-6
    qkv_bias: bool = True
    use_abs_pos: Literal[True] = True
    use_rel_pos: Literal[True] = True
    window_size: Annotated[int, Meta(ge=1, le=256)] = 14
    global_attn_indexes: tuple[int, ...] = (2, 5, 8, 11)
    mlp_dim: Positive = 3072
    downsample_channels: tuple[Positive, Positive] = (512, 1024)

    @property
    def heads(self) -> HeadShape:
        return vision_heads(self.hidden_size, self.num_attention_heads, 2)

    @property
    def side(self) -> int:
        """The number of patches along a side at the training resolution."""
        return self.image_size // self.patch_size


class _RelPosAttention:
    """Attention within square grids of one size, with SAM's decomposed relative position bias.

    SAM adds two terms to each attention score: one for the vertical distance between the query's patch and the key's
    patch, and one for the horizontal distance. The attention kernel takes no bias, so the terms are folded into wider
    heads. Each key gains a one-hot vector for its grid row and another for its grid column. Each query gains its bias
    towards every grid row and every grid column. The dot product of the two then adds exactly the two terms that apply
    to that pair.
    """

    def __init__(self, ops: EncoderOps, heads: HeadShape, side: int, max_rows: int) -> None:
        wide = HeadShape(heads.query, heads.kv, heads.size + 2 * side)
        identity_rope = ops.rotary(np.zeros(1, np.float32), 1.0)
        self.stages = StageGroup(wide, max_rows)
        self._heads, self._side = heads, side

        def queries(context: Context) -> Tensor:
            return ops.rope_store(
                context, ops.input_embeddings(context, 3 * wide.query * wide.size), 0, wide, identity_rope
            )

        def forward(context: Context) -> Tensor:
            return ops.bidirectional_attention(context, queries(context), 0, wide, 1.0)

        self._layer = AttentionStages(
            self.stages.add_stage(forward, 0, has_attention=True), self.stages.add_stage(queries, 0)
        )

    def __call__(self, qkv: FloatArray, rel_pos_bias: FloatArray) -> Encoding:
        """Maps `qkv`, [rows, 3 * hidden], to the attention output, [rows, hidden].

        `rel_pos_bias` is [rows * heads, 2 * distances]. It holds each query's bias for every vertical distance, and
        then for every horizontal distance.
        """
        side, num_heads, head_dim = self._side, self._heads.query, self._heads.size
        # The axes are [grid, row, column, q/k/v, head, widened head_dim].
        wide = np.zeros((len(qkv) // side**2, side, side, 3, num_heads, head_dim + 2 * side), np.float32)
        wide[..., :head_dim] = qkv.reshape(*wide.shape[:-1], head_dim)
        queries, keys = wide[:, :, :, 0], wide[:, :, :, 1]
        queries[..., :head_dim] *= head_dim**-0.5
        tables = rel_pos_bias.reshape(*queries.shape[:-1], 2, -1)  # [grid, row, column, head, direction, distance]
        # Fill in the appended entries for grid rows (axis 1), and then for grid columns (axis 2).
        for axis, offset_in_head in (1, head_dim), (2, head_dim + side):
            # Resize the table to the 2 * side - 1 distances that this grid has, and reverse it. A query's biases
            # towards rows (or columns) 0, 1, 2 and so on are then one contiguous slice of the table.
            table = _interpolate(tables[..., axis - 1, :], 2 * side - 1)[..., ::-1] / _ONE_HOT
            for index in range(side):
                line = (slice(None),) * axis + (index,)  # selects one row, or one column, of every grid
                queries[line][..., offset_in_head : offset_in_head + side] = table[line][
                    ..., side - 1 - index : 2 * side - 1 - index
                ]
                keys[line][..., offset_in_head + index] = _ONE_HOT
        x = yield from self.stages.run_attention(
            self._layer, wide.reshape(len(qkv), -1), range(0, len(qkv) + 1, side**2)
        )
        return x.reshape(len(x), num_heads, -1)[..., :head_dim].reshape(len(x), -1)


def _interpolate(table: FloatArray, length: int) -> FloatArray:
    """Interpolates `table` linearly to `length` along its last axis."""
    old = table.shape[-1]
    if old == length:
        return table
    coordinates = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
    below, above = (table.take(each(coordinates).astype(np.intp), axis=-1) for each in (np.floor, np.ceil))
    interpolated: FloatArray = below + (above - below) * (coordinates % 1).astype(np.float32)
    return interpolated


class _SamBlock(Struct, frozen=True):
    window: int  # the attention window's side, or 0 for global attention
    norm: EncoderStage
    qkv: EncoderStage
    rel_pos: EncoderStage
    output: EncoderStage
    mlp: EncoderStage


class Sam:
    """SAM's ViT, for square images. `sides` lists the possible numbers of patches along a side.

    Most transformer blocks attend within small square windows of patches, and a few attend to the whole image.
    `_RelPosAttention` widens the heads by an amount that depends on the side of the window or image, so each side needs
    its own `StageGroup` in `attention_groups`. The stages without attention are added to `stages`. `chunking.py`
    explains stages.
    """

    def __init__(self, config: SamConfig, weights: Weights, stages: StageGroup, sides: Iterable[int]) -> None:
        ops, hidden, channels = weights.embedding_ops, config.hidden_size, config.output_channels
        self._config, self._weights, self._stages = config, weights, stages
        self._patch_embed = self._linear("patch_embed.proj", hidden, 3 * config.patch_size**2, bias=True)
        self._position_embedding = weights.linear(
            {f"{PREFIX}.pos_embed": config.side**2}, hidden, role="unquantized"
        ).weight
        self._blocks = list(map(self._load_block, range(config.num_hidden_layers)))
        self._neck = self._linear("neck.0", channels, hidden, self._norm("neck.1", channels, _NECK_EPS))
        middle, last = config.downsample_channels
        # Each entry is a 3 x 3 convolution's stride, and the linear stage that applies it after `im2col`.
        self._convolutions = [
            (1, self._linear("neck.2", channels, 9 * channels, self._norm("neck.3", channels, _NECK_EPS))),
            (2, self._linear("net_2", middle, 9 * channels)),
            (2, self._linear("net_3", last, 9 * middle)),
        ]
        window, rows = config.window_size, {side: side**2 for side in sides}
        padded_side = ceil_div(max(rows), window) * window  # the largest side, padded to whole windows
        rows[window] = padded_side**2
        self._attention = {side: _RelPosAttention(ops, config.heads, side, max_rows) for side, max_rows in rows.items()}
        self.attention_groups: Final = [attention.stages for attention in self._attention.values()]

    def encode(self, patches: FloatArray) -> Encoding:
        """Maps [side * side, 3 * patch * patch] to [ceil(side / 4) ** 2, downsample_channels[-1]]."""
        run_rowwise, side = self._stages.run_rowwise, math.isqrt(len(patches))
        x = yield from run_rowwise(self._patch_embed, patches)
        x += resize_bicubic(
            self._weights.embedding_ops.read_rows(self._position_embedding, 0, self._config.side**2), side
        )
        for block in self._blocks:
            window = block.window or side
            normed = yield from run_rowwise(block.norm, x)
            qkv = yield from run_rowwise(block.qkv, window_partition(normed, window))
            queries = qkv[:, : x.shape[1]].reshape(-1, self._config.heads.size)
            rel_pos_bias = yield from run_rowwise(block.rel_pos, queries)
            attended = yield from self._attention[window](qkv, rel_pos_bias)
            x += yield from run_rowwise(block.output, window_unpartition(attended, window, side))
            x = yield from run_rowwise(block.mlp, x)
        x = yield from run_rowwise(self._neck, x)
        for stride, stage in self._convolutions:
            x = yield from run_rowwise(stage, im2col(x, stride))
        return x

    def _load_block(self, layer: int) -> _SamBlock:
        config, ops, prefix = self._config, self._weights.embedding_ops, f"blocks.{layer}"
        hidden, intermediate, head_dim = config.hidden_size, config.mlp_dim, config.heads.size
        window = 0 if layer in config.global_attn_indexes else config.window_size
        stage, linear = partial(add_rowwise_stage, self._stages, ops), partial(self._weights.linear, role="unquantized")
        num_distances = 2 * (window or config.side) - 1
        rel_pos = linear({f"{PREFIX}.{prefix}.attn.rel_pos_{axis}": num_distances for axis in "hw"}, head_dim)
        norm1, norm2 = (self._norm(f"{prefix}.norm{index}", hidden, config.layer_norm_eps) for index in (1, 2))
        up = linear({f"{PREFIX}.{prefix}.mlp.lin1": intermediate}, hidden, bias=True)
        down = linear({f"{PREFIX}.{prefix}.mlp.lin2": hidden}, intermediate, bias=True)
        return _SamBlock(
            window,
            norm=stage(norm1, hidden, 1),
            qkv=self._linear(f"{prefix}.attn.qkv", 3 * hidden, hidden, bias=config.qkv_bias),
            rel_pos=stage(rel_pos, head_dim, 2 * num_distances),
            output=self._linear(f"{prefix}.attn.proj", hidden, hidden, bias=True),
            mlp=stage(lambda x: down(ops.activate(up(norm2(x)), "gelu"), residual=x), hidden, 2 * intermediate),
        )

    def _linear(
        self,
        module: str,
        outputs: int,
        inputs: int,
        post_norm: Callable[[Tensor], Tensor] = lambda x: x,
        bias: bool = False,
    ) -> EncoderStage:
        linear = self._weights.linear({f"{PREFIX}.{module}": outputs}, inputs, bias, role="unquantized")
        return add_rowwise_stage(
            self._stages, self._weights.embedding_ops, lambda x: post_norm(linear(x)), inputs, outputs
        )

    def _norm(self, module: str, hidden: int, eps: float) -> Callable[[Tensor], Tensor]:
        norm = self._weights.layer_norm(f"{PREFIX}.{module}", hidden, eps)
        return partial(self._weights.embedding_ops.layer_norm, norm=norm)
