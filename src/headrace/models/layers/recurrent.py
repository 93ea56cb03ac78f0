"""The recurrent sublayers that take the place of attention in most layers of a hybrid model.

Checkpoints fuse a sublayer's input projections into one or two tensors, and convolve several of them with one weight.
Here each is a parameter of its own, such as `in_proj_q` and `conv1d_q`, whose rows are in the order of the heads. A
tensor-parallel rank can therefore take one range of rows from each.
"""

from collections.abc import Mapping
from typing import Final

from headrace.backends.ops import (
    CausalConv,
    Context,
    DeltaNetWeights,
    Mamba2Weights,
    RecurrentKind,
    StateShape,
    Tensor,
    Vector,
)
from headrace.models.layers.decoder import LayerSpec, OutputProjection

# The module that holds each kind of sublayer within a decoder layer.
RECURRENT_MODULES: Final[Mapping[RecurrentKind, str]] = {
    "short_conv": "conv",
    "gated_delta_net": "linear_attn",
    "mamba2": "mamba",
}
_CONVOLVED: Final[Mapping[RecurrentKind, str]] = {"short_conv": "x", "gated_delta_net": "qkv", "mamba2": "xBC"}


def in_proj_widths(shape: StateShape) -> dict[str, int]:
    """Returns the number of outputs of each input projection, in the order that the operation takes them."""
    keys, values, heads = shape.key_width, shape.value_width, shape.heads
    widths = {
        "short_conv": {"B": values, "C": values, "x": values},
        "gated_delta_net": {"q": keys, "k": keys, "v": values, "z": values, "b": heads, "a": heads},
        "mamba2": {"z": values, "x": values, "B": keys, "C": keys, "dt": heads},
    }
    return {f"in_proj_{part}": width for part, width in widths[shape.kind].items()}


def conv_widths(shape: StateShape) -> dict[str, int]:
    """Returns the number of channels in each part of the convolution, in order."""
    widths = in_proj_widths(shape)
    return {f"conv1d_{part}": widths[f"in_proj_{part}"] for part in _CONVOLVED[shape.kind]}


class _RecurrentSublayer:
    """Loads what every kind of recurrent sublayer has: the input norm, the convolution and the output projection."""

    def __init__(self, layer: LayerSpec, proj_bias: bool, conv_bias: bool) -> None:
        weights, shape = layer.weights, layer.cache_group.state
        assert shape is not None
        self._ops, self._index, self._shape = weights.ops, layer.index, shape
        self._prefix = prefix = f"{layer.prefix}.{RECURRENT_MODULES[shape.kind]}"
        self._norm = layer.norm("input_layernorm")
        self._in_proj_widths = {f"{prefix}.{module}": width for module, width in in_proj_widths(shape).items()}
        channels = {f"{prefix}.{module}": width for module, width in conv_widths(shape).items()}
        self._conv = CausalConv(
            weights.vector({f"{module}.weight": width * shape.conv_kernel for module, width in channels.items()}),
            weights.vector({f"{module}.bias": width for module, width in channels.items()}) if conv_bias else None,
        )
        output = weights.linear({f"{prefix}.out_proj": layer.config.hidden_size}, shape.value_width, proj_bias)
        self._out_proj = OutputProjection(layer, output, "post_attention_layernorm")

    def _head_scalars(self, layer: LayerSpec, *names: str) -> list[Vector]:
        return [layer.weights.vector({f"{self._prefix}.{name}": self._shape.heads}) for name in names]


class ShortConv(_RecurrentSublayer):
    """LFM2's gated short convolution, whose only state is the convolution's last few inputs."""

    def __init__(self, layer: LayerSpec, bias: bool) -> None:
        super().__init__(layer, bias, bias)
        self._in_proj = layer.weights.linear(self._in_proj_widths, layer.config.hidden_size, bias)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        bcx = self._in_proj(self._ops.rms_norm(x, self._norm))
        return self._out_proj(self._ops.short_conv(context, bcx, self._index, self._conv), x)


class GatedDeltaNet(_RecurrentSublayer):
    """The linear attention of Qwen3-Next and Qwen3.5."""

    def __init__(self, layer: LayerSpec) -> None:
        super().__init__(layer, proj_bias=False, conv_bias=False)
        weights, config = layer.weights, layer.config
        *qkvz, b, a = self._in_proj_widths.items()
        self._in_proj_qkvz = weights.linear(dict(qkvz), config.hidden_size)
        self._in_proj_ba = weights.linear(dict([b, a]), config.hidden_size, role="gate")
        # Unlike the model's other norms, this one adds no offset to its weight.
        norm = weights.norm(f"{self._prefix}.norm", self._shape.value_size, config.rms_norm_eps)
        a_log, dt_bias = self._head_scalars(layer, "A_log", "dt_bias")
        self._weights = DeltaNetWeights(self._conv, a_log, dt_bias, norm)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        normed = self._ops.rms_norm(x, self._norm)
        qkvz, ba = self._in_proj_qkvz(normed), self._in_proj_ba(normed)
        return self._out_proj(self._ops.gated_delta_net(context, qkvz, ba, self._index, self._weights), x)


class Mamba2(_RecurrentSublayer):
    """The Mamba2 mixer of Nemotron-H and Granite 4."""

    def __init__(self, layer: LayerSpec, proj_bias: bool, conv_bias: bool, dt_limits: tuple[float, float]) -> None:
        super().__init__(layer, proj_bias, conv_bias)
        weights, config = layer.weights, layer.config
        self._in_proj = weights.linear(self._in_proj_widths, config.hidden_size, proj_bias)
        norm = weights.norm(f"{self._prefix}.norm", self._shape.value_width, config.rms_norm_eps)
        a_log, dt_bias, skip = self._head_scalars(layer, "A_log", "dt_bias", "D")
        self._weights = Mamba2Weights(self._conv, a_log, dt_bias, skip, norm, dt_limits)

    def __call__(self, context: Context, x: Tensor) -> Tensor:
        zxbcdt = self._in_proj(self._ops.rms_norm(x, self._norm))
        return self._out_proj(self._ops.mamba2(context, zxbcdt, self._index, self._weights), x)
