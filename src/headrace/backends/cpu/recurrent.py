"""Records recurrent layers, and allocates their state slots."""

import math
from typing import cast

from headrace import _native as native
from headrace.backends.backend import CacheGroup
from headrace.backends.cpu.graph import Node
from headrace.backends.cpu.trace import Trace, node_of
from headrace.backends.ops import CausalConv, Context, DeltaNetWeights, Mamba2Weights, Tensor, Vector
from headrace.core.cache_group import PoolSpec


def state_pool(index: int, group: CacheGroup, spec: PoolSpec, batch_slots: int) -> native.StatePool:
    state = group.state
    assert state
    sizes = state.groups, state.heads, state.key_size, state.value_size, state.conv_kernel
    shape = native.StateShape(native.RecurrentKind[state.kind], *sizes)
    return native.StatePool(index, len(group.layers), shape, spec.state_slots, batch_slots, spec.max_draft_tokens)


def record_recurrent(
    context: Context, layer: int, conv: CausalConv, weights: DeltaNetWeights | Mamba2Weights | None, *inputs: Tensor
) -> Tensor:
    """Records a recurrent layer. `weights` is None for a short convolution."""
    trace = cast(Trace, context)
    shape, (_, index) = trace.kv.group_of(layer).state, trace.kv.place(layer)
    if shape is None:
        raise ValueError(f"layer {layer} is not in a recurrent cache group")
    conv_weights = cast(native.Vector, conv.weight), _vector(conv.bias)
    a_log, dt_bias = (_vector(weights.a_log), _vector(weights.dt_bias)) if weights else (None, None)
    norm = native.Norm(cast(native.Vector, weights.norm.weight), weights.norm.eps) if weights else native.Norm()
    skip = _vector(weights.skip) if isinstance(weights, Mamba2Weights) else None
    min_dt, max_dt = weights.dt_limits if isinstance(weights, Mamba2Weights) else (0.0, math.inf)

    def build(x: native.Buffer, *others: native.Buffer) -> native.Recurrent:
        ba, out = others if len(others) == 2 else (None, others[0])
        return native.Recurrent(x, ba, index, *conv_weights, a_log, dt_bias, skip, norm, min_dt, max_dt, out)

    return trace.record(Node(build, tuple(map(node_of, inputs)), shape.value_width, native.RowKind.tokens))


def _vector(vector: Vector | None) -> native.Vector | None:
    return cast(native.Vector | None, vector)
