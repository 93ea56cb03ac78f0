"""From the tensors that a checkpoint or a trainer has to those that a model asks for, which have Llama's names."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

import numpy as np
from msgspec import Struct

from headrace.backends.ops import Heads, HostMatrix
from headrace.backends.quantized import Quantized

Shape = tuple[int, ...]
Fused = Mapping[str, Mapping[str, slice]]  # by a saved module's last name: the modules that its rows hold

# Each release of transformers nests a multimodal checkpoint's decoder in a way of its own.
_TEXT_ROOT: Final = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
_STACKED: Final = re.compile(r"(?P<experts>.*\.experts)\.(?P<module>gate_up_proj|down_proj)(?P<bias>_bias)?")


def _whole(values: HostMatrix) -> HostMatrix:
    return values


class Piece(Struct, frozen=True):
    """One of the model's tensors: `take` of a saved one, or of the slice `index` of that one's first axis."""

    name: str
    shape: Shape
    take: Callable[[HostMatrix], HostMatrix] = _whole
    index: int | None = None

    def of(self, saved: HostMatrix) -> HostMatrix:
        return self.take(saved if self.index is None or isinstance(saved, Quantized) else saved[self.index])


def own_name(name: str) -> str:
    root = _TEXT_ROOT.match(name)
    if root is None:
        return name
    return ("" if name.startswith("lm_head", root.end()) else "model.") + name[root.end() :]


def gate_then_up(inner: int) -> Fused:
    return {"gate_up_proj": {"gate_proj": slice(inner), "up_proj": slice(inner, None)}}


def query_key_value(heads: Heads) -> Mapping[str, slice]:
    keys = heads.query * heads.size
    values = keys + heads.kv * heads.size
    return {"q_proj": slice(keys), "k_proj": slice(keys, values), "v_proj": slice(values, None)}


def pieces_of(name: str, shape: Shape, fused: Fused, interleaved: bool) -> list[Piece]:
    """Experts may be stacked in one tensor. `interleaved` ones alternate gate and up, and are stacked transposed."""
    stacked = _STACKED.fullmatch(name)
    if stacked is None or len(shape) < 2:
        return _split(name, shape, _of_expert(shape, interleaved) if ".experts." in name and shape else fused)
    each, inner = (
        f"{stacked['module']}.{'bias' if stacked['bias'] else 'weight'}",
        shape[:0:-1] if interleaved else shape[1:],
    )
    return [
        Piece(piece.name, piece.shape, partial(_of_transpose, piece) if interleaved else piece.take, expert)
        for expert in range(shape[0] * all(shape))
        for piece in _split(f"{stacked['experts']}.{expert}.{each}", inner, _of_expert(inner, interleaved))
    ]


def _of_expert(shape: Shape, interleaved: bool) -> Fused:
    if interleaved:
        return {"gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}}
    return gate_then_up(shape[0] // 2)


def _split(name: str, shape: Shape, fused: Fused) -> list[Piece]:
    module, _, kind = name.rpartition(".")
    parent, _, last = module.rpartition(".")
    if last not in fused or not shape:
        return [Piece(name, shape)]
    return [
        Piece(f"{parent}.{part}.{kind}", (len(range(shape[0])[rows]), *shape[1:]), partial(_rows, rows))
        for part, rows in fused[last].items()
    ]


def _rows(rows: slice, values: HostMatrix) -> HostMatrix:
    return values.rows(rows) if isinstance(values, Quantized) else np.ascontiguousarray(values[rows])


def _of_transpose(piece: Piece, values: HostMatrix) -> HostMatrix:
    assert not isinstance(values, Quantized)
    return piece.take(values.T)
