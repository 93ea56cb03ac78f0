"""Maps tensors from a checkpoint or a trainer to a model's parameters, whose canonical names are Llama's."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Final

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import HeadShape, HostArray, HostMatrix
from headrace.backends.quantized import Quantized, dequantize

Shape = tuple[int, ...]


class InterleavedRows(Struct, frozen=True):
    """The rows from `start` to `stop` of every `period` rows, for a tensor that is fused one head at a time."""

    start: int
    stop: int
    period: int


Rows = slice | InterleavedRows
# Maps each module that a checkpoint stores fused, such as "qkv_proj", to the modules inside it, such as "q_proj", and
# the rows of the fused weight that belong to each of them.
FusedModules = Mapping[str, Mapping[str, Rows]]

# Each transformers release nests a multimodal checkpoint's decoder under a different prefix.
_TEXT_PREFIX: Final = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
_STACKED_EXPERTS: Final = re.compile(r"(?P<experts>.*\.experts)\.(?P<module>(gate_)?up_proj|down_proj)(?P<bias>_bias)?")


def _identity(values: HostMatrix) -> HostMatrix:
    return values


class MappedTensor(Struct, frozen=True):
    """Describes how to get one of the model's parameters from a source tensor of a checkpoint or a trainer.

    The parameter is `transform(source)`. If the source stacks all of a layer's experts, it is
    `transform(source[expert_index])`.
    """

    name: str
    shape: Shape
    transform: Callable[[HostMatrix], HostMatrix] = _identity
    expert_index: int | None = None

    def extract(self, source: HostMatrix) -> HostMatrix:
        return self.transform(
            source if self.expert_index is None or isinstance(source, Quantized) else source[self.expert_index]
        )


def canonical_name(name: str) -> str:
    """Replaces a multimodal checkpoint's decoder prefix with the text-only one."""
    root = _TEXT_PREFIX.match(name)
    if root is None:
        return name
    return ("" if name.startswith("lm_head", root.end()) else "model.") + name[root.end() :]


def rename(name: str, parts: Mapping[str, str]) -> str:
    """Replaces each dot-separated part of a tensor's name that is a key of `parts`."""
    return ".".join(parts.get(part, part) for part in name.split("."))


def concatenated(sizes: Mapping[str, int]) -> dict[str, Rows]:
    """Returns the rows of modules that follow each other in a fused tensor, given the number of rows of each.

    The last module takes all remaining rows, so that a tensor with too many fails that module's shape check.
    """
    bounds = [*accumulate(sizes.values(), initial=0)][:-1]
    return dict(zip(sizes, starmap(slice, pairwise([*bounds, None])), strict=True))


def interleaved_by_head(sizes: Mapping[str, int]) -> dict[str, Rows]:
    """Like `concatenated`, for a tensor that repeats the modules for each head. `sizes` are those of one head."""
    spans = zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True)
    return {module: InterleavedRows(*span, sum(sizes.values())) for module, span in spans}


def row_index(rows: Rows, total: int) -> slice | NDArray[np.intp]:
    """Returns the NumPy index that selects `rows` from a tensor with `total` rows."""
    if isinstance(rows, slice):
        return rows
    places = np.arange(total) % rows.period
    return np.flatnonzero((rows.start <= places) & (places < rows.stop))


def flattened(mapped: MappedTensor) -> MappedTensor:
    """Turns a small tensor that is not multiplied as a matrix into a vector parameter."""

    def flatten(values: HostMatrix) -> HostArray:
        return dequantize(mapped.transform(values)).ravel()

    return MappedTensor(mapped.name, (math.prod(mapped.shape),), flatten)


def fused_gate_up(intermediate: int) -> FusedModules:
    return {"gate_up_proj": {"gate_proj": slice(intermediate), "up_proj": slice(intermediate, None)}}


def fused_qkv(heads: HeadShape) -> Mapping[str, slice]:
    k_start = heads.query * heads.size
    v_start = k_start + heads.kv * heads.size
    return {"q_proj": slice(k_start), "k_proj": slice(k_start, v_start), "v_proj": slice(v_start, None)}


def map_tensor(name: str, shape: Shape, fused: FusedModules, interleaved: bool) -> list[MappedTensor]:
    """Splits fused projections, and experts that are stacked as [experts, out_features, in_features].

    With `interleaved`, gate and up rows alternate, and the stack is [experts, in_features, out_features].
    """
    stacked = _STACKED_EXPERTS.fullmatch(name)
    if stacked is None or len(shape) < 2:
        if ".experts." in name and shape:
            fused = _expert_fusion(shape, interleaved)
        return _split(name, shape, fused)
    suffix = f"{stacked['module']}.{'bias' if stacked['bias'] else 'weight'}"
    expert_shape = shape[1:][::-1] if interleaved else shape[1:]
    # A tensor with no values takes no space in the file, so its first axis could claim any number of experts.
    num_experts = 0 if 0 in shape else shape[0]
    return [
        MappedTensor(
            mapped.name,
            mapped.shape,
            partial(transform_transposed, mapped) if interleaved else mapped.transform,
            expert,
        )
        for expert in range(num_experts)
        for mapped in _split(
            f"{stacked['experts']}.{expert}.{suffix}", expert_shape, _expert_fusion(expert_shape, interleaved)
        )
    ]


def _expert_fusion(shape: Shape, interleaved: bool) -> FusedModules:
    if interleaved:
        return {"gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}}
    return fused_gate_up(shape[0] // 2)


def _split(name: str, shape: Shape, fused: FusedModules) -> list[MappedTensor]:
    module, _, suffix = name.rpartition(".")
    parent, _, last = module.rpartition(".")
    if last not in fused or not shape:
        return [MappedTensor(name, shape)]
    return [
        MappedTensor(f"{parent}.{part}.{suffix}", (_count_rows(rows, shape[0]), *shape[1:]), partial(take_rows, rows))
        for part, rows in fused[last].items()
    ]


def _count_rows(rows: Rows, total: int) -> int:
    if isinstance(rows, slice):
        return len(range(total)[rows])
    periods, remainder = divmod(total, rows.period)
    return periods * (rows.stop - rows.start) + len(range(remainder)[rows.start : rows.stop])


def take_rows(rows: Rows, values: HostMatrix) -> HostMatrix:
    index = row_index(rows, values.shape[0])
    return values.rows(index) if isinstance(values, Quantized) else np.ascontiguousarray(values[index])


def transform_transposed(mapped: MappedTensor, values: HostMatrix) -> HostMatrix:
    assert not isinstance(values, Quantized)
    return mapped.transform(values.T)
