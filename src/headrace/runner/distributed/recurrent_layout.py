"""Describes how the tensors of a recurrent sublayer divide among its groups of heads. See `StateShape`."""

from headrace.backends.ops import StateShape
from headrace.models.layers.recurrent import conv_widths, in_proj_widths


def split_axis(shape: StateShape, tensor: str) -> tuple[int, int] | None:
    """Returns the axis along which a tensor holds one group after another, and that axis's length.

    `tensor` is the name within the sublayer, such as "in_proj_q.weight". Returns None if all groups share the tensor.
    """
    module, _, suffix = tensor.partition(".")
    if module in (widths := in_proj_widths(shape)):
        return 0, widths[module]
    if module in (widths := conv_widths(shape)):
        return 0, widths[module] * (shape.conv_kernel if suffix == "weight" else 1)
    if module in ("A_log", "dt_bias", "D"):
        return 0, shape.heads
    if module == "norm" and shape.kind == "mamba2":
        return 0, shape.value_width
    return (1, shape.value_width) if tensor == "out_proj.weight" else None
