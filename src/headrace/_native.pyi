"""The compiled half of the `cpu` backend. Whatever is out of range or of the wrong shape raises `ValueError`."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...

class Format(Enum):
    bfloat16 = ...
    float16 = ...
    float32 = ...
    int8 = ...
    int6 = ...
    int5 = ...
    int4 = ...
    int5_offset = ...
    int4_offset = ...

class Extent(Enum):
    tokens = ...
    readouts = ...

class Activation(Enum):
    none = ...
    silu = ...

class Curve(Enum):
    gelu = ...
    tanh = ...

class TokenProperty(Enum):
    position = ...
    type = ...

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def quantize(
        self,
        format: Format,
        values: _Bytes,
        to: Format,
        codes: _Bytes,
        scales: NDArray[np.uint16],
        offsets: NDArray[np.uint16],
        /,
    ) -> None: ...

class Band:
    def __init__(
        self, device: Device, format: Format, values: _Bytes, scales: _Bytes | None, offsets: _Bytes | None, /
    ) -> None: ...
    @property
    def format(self) -> Format: ...
    @property
    def outputs(self) -> int: ...
    def read_rows(self, into: NDArray[np.float32], /) -> None: ...
    def memory(self) -> memoryview:
        """Valid until the band is dropped or swapped."""
    def drop(self) -> None: ...
    def renew(self, device: Device, /) -> None: ...

class LowRank:
    def __init__(self, down: Band, up: Band, /) -> None: ...

class Matrix:
    def __init__(self, bands: Sequence[Band], gated: bool, /) -> None: ...
    def swap_band(self, index: int, other: Band, /) -> None: ...
    def set_adapter(self, slot: int, adapter: Sequence[LowRank | None], /) -> None: ...
    @property
    def bands(self) -> list[Band]: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class Vector:
    def __init__(self, values: NDArray[np.float32], /) -> None: ...
    def assign(self, start: int, values: NDArray[np.float32], /) -> None: ...
    def __len__(self) -> int: ...

class Buffer:
    def __init__(self, capacity: int, width: int, extent: Extent, /) -> None: ...

class Heads:
    def __init__(self, query: int, kv: int, size: int, /) -> None: ...

class KvPool:
    def __init__(self, layers: int, heads: Heads, pages: int, int8: bool, /) -> None: ...
    @property
    def head_bytes(self) -> int: ...
    def read(self, pages: NDArray[np.int32], tokens: int, into: NDArray[np.uint8], /) -> None: ...
    def write(self, pages: NDArray[np.int32], data: NDArray[np.uint8], /) -> None: ...

class Workspace:
    def __init__(self, device: Device, kv: KvPool, token_limit: int, /) -> None: ...

class Norm:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, weight: Vector, eps: float, /) -> None: ...

class Embed:
    def __init__(self, table: Matrix, output: Buffer, /) -> None: ...

class AddEmbedding:
    def __init__(self, input: Buffer, table: Matrix, by: TokenProperty, output: Buffer, /) -> None: ...

class RmsNorm:
    def __init__(self, input: Buffer, norm: Norm, output: Buffer, /) -> None: ...

class LayerNorm:
    def __init__(self, input: Buffer, norm: Norm, bias: Vector, output: Buffer, /) -> None: ...

class Activate:
    def __init__(self, input: Buffer, curve: Curve, output: Buffer, /) -> None: ...

class Linear:
    def __init__(
        self,
        input: Buffer,
        weight: Matrix,
        activation: Activation,
        bias: Vector | None,
        residual: Buffer | None,
        output: Buffer,
        /,
    ) -> None: ...

class Turns:
    def __init__(self, frequencies: Vector, scale: float, output: Buffer, /) -> None: ...

class RopeStore:
    def __init__(
        self, qkv: Buffer, turns: Buffer, layer: int, query_norm: Norm, key_norm: Norm, output: Buffer, /
    ) -> None: ...

class Attention:
    def __init__(self, queries: Buffer, layer: int, scale: float, two_way: bool, output: Buffer, /) -> None: ...

class ReadoutRows:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

class SumRanks:
    def __init__(
        self, input: Buffer, total: Callable[[memoryview], None], residual: Buffer | None, output: Buffer, /
    ) -> None:
        """`total` gets the step's rows end to end, in memory that is valid until it returns."""

class MeanRows:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

_EmbeddingOperation: TypeAlias = AddEmbedding | LayerNorm | Activate | MeanRows
_DecoderOperation: TypeAlias = Embed | RmsNorm | Linear | Turns | RopeStore | Attention | ReadoutRows | SumRanks
_Operation: TypeAlias = _DecoderOperation | _EmbeddingOperation
_Scores: TypeAlias = tuple[int, float, list[tuple[int, float]], list[float]]  # readout, logprob, top, asked

class Program:
    def __init__(
        self, space: Workspace, body: Sequence[_Operation], hidden: Buffer, head: Matrix, bias: Vector | None, /
    ) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        bounds: NDArray[np.int32],
        starts: NDArray[np.int32],
        rows: NDArray[np.int32],
        page_tables: NDArray[np.int32],
        adapters: NDArray[np.int32],
        readouts: Sequence[object],
        /,
    ) -> tuple[list[int], list[_Scores]]:
        """Run a `Batch` without the GIL. `readouts` is its list of `Readout`."""

class Embedder:
    def __init__(self, space: Workspace, body: Sequence[_Operation], result: Buffer, /) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        bounds: NDArray[np.int32],
        starts: NDArray[np.int32],
        rows: NDArray[np.int32],
        page_tables: NDArray[np.int32],
        adapters: NDArray[np.int32],
        token_types: NDArray[np.int32],
        readouts: NDArray[np.int32],
        /,
    ) -> bytes:
        """Run a `Batch` without the GIL, and return a row of float32 for each of the tokens at `readouts`."""
