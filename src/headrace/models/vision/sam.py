"""Segment Anything's image encoder, with two more convolutions that each halve its grid."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from headrace.backends.ops import Context, EncoderOps, Heads, Tensor
from headrace.config.server_args import Positive
from headrace.models.architecture import Epsilon
from headrace.models.loading.weights import Weights
from headrace.models.vision.encoder import row_stage, tower_heads
from headrace.models.vision.grids import into_windows, neighbourhoods, out_of_windows, resized
from headrace.models.vision.passes import Encoding, Layer, Passes, Rows, Stage

ROOT: Final = "model.sam_model"
SHRINK: Final = 4  # patches along the side of an output

_NECK_EPS: Final = 1e-6
_MARK: Final = 8.0  # near a key's own length, since a key's numbers are rounded to one unit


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
    def heads(self) -> Heads:
        return tower_heads(self.hidden_size, self.num_attention_heads, 2)

    @property
    def side(self) -> int:
        """Of the grid that it was trained on."""
        return self.image_size // self.patch_size


class _GridAttention:
    """Within square grids of one size, where a score also depends on how far the key lies down and across.

    Plain attention does that with wider heads: a key gains a mark for its row and one for its column, and a query
    gains what it adds for each row and each column.
    """

    def __init__(self, ops: EncoderOps, heads: Heads, side: int, most_rows: int) -> None:
        wide = Heads(heads.query, heads.kv, heads.size + 2 * side)
        still = ops.rotary(np.zeros(1, np.float32), 1.0)
        self.passes = Passes(wide, most_rows)
        self._heads, self._side = heads, side

        def queries(context: Context) -> Tensor:
            return ops.rope_store(context, ops.given_rows(context, 3 * wide.query * wide.size), 0, wide, still)

        def whole(context: Context) -> Tensor:
            return ops.two_way_attention(context, queries(context), 0, wide, 1.0)

        self._layer = Layer(self.passes.stage(whole, 0, attends=True), self.passes.stage(queries, 0))

    def __call__(self, qkv: Rows, by_distance: Rows) -> Encoding:
        """`by_distance` has, for each query head, what it adds at each trained distance down and then across."""
        side, count, size = self._side, self._heads.query, self._heads.size
        wide = np.zeros((len(qkv) // side**2, side, side, 3, count, size + 2 * side), np.float32)
        wide[..., :size] = qkv.reshape(*wide.shape[:-1], size)
        queries, keys = wide[:, :, :, 0], wide[:, :, :, 1]
        queries[..., :size] *= size**-0.5
        tables = by_distance.reshape(*queries.shape[:-1], 2, -1)
        for axis, first in (1, size), (2, size + side):
            table = _stretched(tables[..., axis - 1, :], 2 * side - 1)[..., ::-1] / _MARK
            for at in range(side):
                line = (slice(None),) * axis + (at,)
                queries[line][..., first : first + side] = table[line][..., side - 1 - at : 2 * side - 1 - at]
                keys[line][..., first + at] = _MARK
        x = yield from self.passes.attend(self._layer, wide.reshape(len(qkv), -1), range(0, len(qkv) + 1, side**2))
        return x.reshape(len(x), count, -1)[..., :size].reshape(len(x), -1)


def _stretched(table: Rows, length: int) -> Rows:
    """Linearly, along its last axis."""
    old = table.shape[-1]
    if old == length:
        return table
    places = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
    below, above = (table.take(each(places).astype(np.intp), axis=-1) for each in (np.floor, np.ceil))
    stretched: Rows = below + (above - below) * (places % 1).astype(np.float32)
    return stretched


class _Block(Struct, frozen=True):
    window: int  # 0 for the whole grid
    norm: Stage
    qkv: Stage
    distances: Stage
    output: Stage
    mlp: Stage


class Sam:
    """For square images with any of `sides` patches along a side. Its stages without attention join `passes`."""

    def __init__(self, config: SamConfig, weights: Weights, passes: Passes, sides: Iterable[int]) -> None:
        ops, width, channels = weights.embedding_ops, config.hidden_size, config.output_channels
        self._config, self._weights, self._passes = config, weights, passes
        self._embed = self._linear("patch_embed.proj", width, 3 * config.patch_size**2, bias=True)
        self._places = weights.linear({f"{ROOT}.pos_embed": config.side**2}, width, role="exact").weight
        self._blocks = list(map(self._block, range(config.num_hidden_layers)))
        self._neck = self._linear("neck.0", channels, width, self._norm("neck.1", channels, _NECK_EPS))
        middle, last = config.downsample_channels
        self._convolutions = [
            (1, self._linear("neck.2", channels, 9 * channels, self._norm("neck.3", channels, _NECK_EPS))),
            (2, self._linear("net_2", middle, 9 * channels)),
            (2, self._linear("net_3", last, 9 * middle)),
        ]
        window, rows = config.window_size, {side: side**2 for side in sides}
        rows[window] = (-(-max(rows) // window) * window) ** 2
        self._attention = {side: _GridAttention(ops, config.heads, side, most) for side, most in rows.items()}
        self.attending: Final = [attention.passes for attention in self._attention.values()]

    def encode(self, patches: Rows) -> Encoding:
        each_row, side = self._passes.each_row, math.isqrt(len(patches))
        x = yield from each_row(self._embed, patches)
        x += resized(self._weights.embedding_ops.read_rows(self._places, 0, self._config.side**2), side)
        for block in self._blocks:
            window = block.window or side
            normed = yield from each_row(block.norm, x)
            qkv = yield from each_row(block.qkv, into_windows(normed, window))
            queries = qkv[:, : x.shape[1]].reshape(-1, self._config.heads.size)
            attended = yield from self._attention[window](qkv, (yield from each_row(block.distances, queries)))
            x += yield from each_row(block.output, out_of_windows(attended, window, side))
            x = yield from each_row(block.mlp, x)
        x = yield from each_row(self._neck, x)
        for stride, stage in self._convolutions:
            x = yield from each_row(stage, neighbourhoods(x, stride))
        return x

    def _block(self, layer: int) -> _Block:
        config, ops, at = self._config, self._weights.embedding_ops, f"blocks.{layer}"
        width, inner, size = config.hidden_size, config.mlp_dim, config.heads.size
        window = 0 if layer in config.global_attn_indexes else config.window_size
        stage, linear = partial(row_stage, self._passes, ops), partial(self._weights.linear, role="exact")
        reach = 2 * (window or config.side) - 1
        distances = linear({f"{ROOT}.{at}.attn.rel_pos_{axis}": reach for axis in "hw"}, size)
        first, second = (self._norm(f"{at}.norm{index}", width, config.layer_norm_eps) for index in (1, 2))
        up = linear({f"{ROOT}.{at}.mlp.lin1": inner}, width, bias=True)
        down = linear({f"{ROOT}.{at}.mlp.lin2": width}, inner, bias=True)
        return _Block(
            window,
            norm=stage(first, width, 1),
            qkv=self._linear(f"{at}.attn.qkv", 3 * width, width, bias=config.qkv_bias),
            distances=stage(distances, size, 2 * reach),
            output=self._linear(f"{at}.attn.proj", width, width, bias=True),
            mlp=stage(lambda x: down(ops.activate(up(second(x)), "gelu"), residual=x), width, 2 * inner),
        )

    def _linear(
        self,
        module: str,
        outputs: int,
        inputs: int,
        then: Callable[[Tensor], Tensor] = lambda x: x,
        bias: bool = False,
    ) -> Stage:
        linear = self._weights.linear({f"{ROOT}.{module}": outputs}, inputs, bias, role="exact")
        return row_stage(self._passes, self._weights.embedding_ops, lambda x: then(linear(x)), inputs, outputs)

    def _norm(self, module: str, width: int, eps: float) -> Callable[[Tensor], Tensor]:
        norm = self._weights.layer_norm(f"{ROOT}.{module}", width, eps)
        return partial(self._weights.embedding_ops.layer_norm, norm=norm)
