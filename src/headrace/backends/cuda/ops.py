"""Each operation queues its kernels at once, except `linear`, which waits to see what uses it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Final, cast

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.cuda.device import Device
from headrace.backends.cuda.kernels import attention, rope, rows
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.layout import Tables
from headrace.backends.ops import Activation, Context, Heads, HostArray, Matrix, Norm, Rotary, Tensor, Vector

_DTYPES: Final = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@contextmanager
def memory_errors() -> Iterator[None]:
    """torch, the driver and cuBLAS each have their own way to say that the device is full."""
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):
            raise MemoryError from error
        raise


@dataclass(frozen=True, eq=False, slots=True)
class _Rotation:
    frequencies: torch.Tensor
    scale: float


@dataclass(frozen=True, slots=True)
class State:
    """What stays on the device from one step to the next."""

    pool: list[tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values
    page_tables: torch.Tensor
    drawn: torch.Tensor  # each row's last token


@dataclass(slots=True)
class Step:
    """What a `Context` holds, for one pass."""

    state: State
    tables: Tables
    turns: dict[_Rotation, torch.Tensor] = field(default_factory=dict)


@dataclass(slots=True)
class Product:
    """A `linear`. A norm takes over its residual sum, and the output head is run a block of rows at a time."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    result: torch.Tensor | None = None


class CudaOps:
    def __init__(self, device: Device, deterministic: bool) -> None:
        self._device = device
        self._deterministic = deterministic
        self._dtype: torch.dtype | None = None
        self._narrow_biases: dict[tuple[torch.Tensor, torch.dtype], torch.Tensor] = {}

    @property
    def dtype(self) -> torch.dtype:
        """Of activations: that of the first matrix."""
        assert self._dtype is not None
        return self._dtype

    @memory_errors()
    def matrix(self, parts: Sequence[HostArray]) -> Matrix:
        dtype, heights = _DTYPES[parts[0].dtype.name], [len(part) for part in parts]
        self._dtype = self._dtype or dtype
        stacked = torch.empty((sum(heights), parts[0].shape[1]), dtype=dtype, device=self._device.place)
        for target, part in zip(stacked.split_with_sizes(heights), parts, strict=True):
            # As bytes, because torch does not know NumPy's bfloat16.
            target.copy_(torch.from_numpy(np.require(part, requirements=["C", "W"]).view(np.uint8)).view(dtype))
        return Matrix(stacked)

    def gated_matrix(self, gate: HostArray, up: HostArray) -> Matrix:
        return self.matrix([gate, up])

    @memory_errors()
    def vector(self, values: HostArray) -> Vector:
        return Vector(torch.from_numpy(values.astype(np.float32)).to(self._device.place))

    def rotary(self, frequencies: NDArray[np.float32], scale: float) -> Rotary:
        return Rotary(_Rotation(cast(torch.Tensor, self.vector(frequencies)), scale))

    def embed(self, context: Context, table: Matrix) -> Tensor:
        step = cast(Step, context)
        return Tensor(rows.embed(cast(torch.Tensor, table), step.tables.tokens, step.state.drawn))

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        update = None
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            update, x.result = self._multiply(x), x.residual
        return Tensor(rows.add_norm(self._dense(x), update, cast(torch.Tensor, norm.weight), norm.eps, self.dtype))

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        matrix = cast(torch.Tensor, weight)
        stream = None if residual is None else self._dense(residual)
        return Tensor(Product(self._dense(x).to(matrix.dtype), matrix, cast(torch.Tensor | None, bias), stream))

    def gated_linear(self, x: Tensor, weight: Matrix, activation: Activation, bias: Vector | None = None) -> Tensor:
        return Tensor(rows.silu_gate(self._dense(self.linear(x, weight, bias))))

    def rope_store(
        self,
        context: Context,
        qkv: Tensor,
        layer: int,
        heads: Heads,
        rotary: Rotary,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        step, rotation = cast(Step, context), cast(_Rotation, rotary)
        tokens, pool = step.tables.tokens, step.state.pool[layer]
        if rotation not in step.turns:
            step.turns[rotation] = rope.turns_for(tokens, rotation.frequencies, rotation.scale)
        norms = _head_norm(query_norm), _head_norm(key_norm)
        return Tensor(rope.rope_store(self._dense(qkv), tokens, step.turns[rotation], pool, heads, *norms))

    def attention(self, context: Context, queries: Tensor, layer: int, heads: Heads, scale: float) -> Tensor:
        step, dense = cast(Step, context), self._dense(queries)
        out = torch.empty_like(dense, dtype=self.dtype)
        for work in step.tables.attention:
            attention.attend(out, dense, step.state.pool[layer], step.state.page_tables, work, heads, scale)
        return Tensor(out)

    def readout_rows(self, context: Context, x: Tensor) -> Tensor:
        kept = cast(Step, context).tables.readouts
        if isinstance(x, Product) and x.result is None and x.residual is not None:
            return Tensor(Product(x.x.index_select(0, kept), x.weight, x.bias, x.residual.index_select(0, kept)))
        return Tensor(self._dense(x).index_select(0, kept))

    def _dense(self, x: Tensor) -> torch.Tensor:
        if not isinstance(x, Product):
            return cast(torch.Tensor, x)
        if x.result is None:
            x.result = self._multiply(x) if x.residual is None else x.residual.add_(self._multiply(x))
        return x.result

    def _multiply(self, product: Product) -> torch.Tensor:
        x, weight, bias = product.x, product.weight, product.bias
        if self._deterministic:
            return matmul(self._device.chip, x, weight, bias, weight.dtype)
        if bias is not None:
            if (bias, x.dtype) not in self._narrow_biases:
                self._narrow_biases[bias, x.dtype] = bias.to(x.dtype)
            bias = self._narrow_biases[bias, x.dtype]
        return torch.nn.functional.linear(x, weight, bias)


def _head_norm(norm: Norm | None) -> rope.HeadNorm:
    return (None, 0.0) if norm is None else (cast(torch.Tensor, norm.weight), float(norm.eps))
