"""The shards' weights as if they were whole, so that updates and adapters need not know of ranks."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix, LoraWeights, Matrix, Ops, Vector, WeightChange
from headrace.backends.quantized import Quantized, dense
from headrace.models.loading.parameters import Held, MatrixParameter, VectorParameter
from headrace.models.loading.storage import Storage
from headrace.models.loading.tensors import TensorSource
from headrace.runner.distributed import rpc
from headrace.runner.distributed.shard_layout import Shard
from headrace.runner.distributed.worker_group import WorkerGroup


class _Unconverted(Storage, frozen=True):
    """Each rank converts its own part, as it did at launch."""

    def convert(self, ops: Ops, name: str, values: HostMatrix) -> HostMatrix:
        return values


def whole_held(own: Mapping[str, Held], shard: Shard, source: TensorSource) -> dict[str, Held]:
    """A vector's handle is its name, and a matrix's is the list of its parts' names."""
    handles: dict[int, list[str]] = {}
    wholes: dict[Held, Held] = {}  # a tied pair stays one object
    for name, held in own.items():
        if held in wholes:
            continue
        cut = shard.cut(name)
        shape = cut.widen(held.shape) if cut else held.shape
        if isinstance(held, VectorParameter):
            wholes[held] = VectorParameter(Vector(name), 0, widen(dense(source.read(name, shape))).copy())
        else:
            names = handles.setdefault(id(held.matrix), [""] * held.parts)
            names[held.part] = name
            storage = _Unconverted(held.storage.dtype, held.storage.scheme)
            wholes[held] = MatrixParameter(
                Matrix(names), held.part, held.parts, (shape[0], shape[1]), storage, held.adaptable
            )
    return {name: wholes[held] for name, held in own.items()}


class _Change:
    """Prepared on every rank, which all forget it when this is dropped."""

    def __init__(self, workers: WorkerGroup, number: int) -> None:
        self.number = number
        self._workers = workers
        weakref.finalize(self, workers.forget, number)

    def __call__(self) -> None:
        """In the steps' lane, so that it falls between the same two steps everywhere."""
        self._workers.ask("steps", lambda _: rpc.Apply(self.number))


class GatheredOps:
    """What `LiveOps` adds to `Ops`, for the handles of `whole_held`."""

    def __init__(self, workers: WorkerGroup, held: Mapping[str, Held]) -> None:
        self._workers = workers
        self._held = held
        self._numbers = count()

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        return self._replacement(_names(matrix)[part], values)

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        return self._replacement(cast(str, vector), values)

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        def order(change: int, shard: Shard) -> rpc.RpcRequest:
            pairs = zip(map(shard.cut, _names(matrix)), parts, strict=True)
            own = [cut.of_adapter(pair) if cut and pair else pair for cut, pair in pairs]
            return rpc.Adapt(change, _names(matrix)[0], slot, own)

        return self._prepare(order)

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        name = _names(matrix)[part]
        outputs, inputs = self._held[name].shape
        whole = np.empty((min(rows, outputs), inputs), np.float32)

        def order(shard: Shard) -> rpc.RpcRequest | None:
            cut = shard.cut(name)
            own = len(whole[cut.index]) if cut else len(whole) * (shard.rank == 0)
            return rpc.ReadRows(name, own) if own else None

        for shard, values in self._workers.ask("weights", order):
            whole[cut.index if (cut := shard.cut(name)) else ...] = values
        return whole

    def stow(self, matrices: Sequence[Matrix]) -> WeightChange:
        """All of them, whichever are named. If one rank cannot, the others take theirs back."""
        restore = _Change(self._workers, next(self._numbers))
        try:
            self._workers.ask("weights", lambda _: rpc.OffloadWeights(restore.number))
        except Exception:
            restore()
            raise
        return restore

    def _replacement(self, name: str, values: HostMatrix) -> WeightChange:
        def order(change: int, shard: Shard) -> rpc.RpcRequest | None:
            if not shard.holds(name):
                return None
            own = cut.of(values) if (cut := shard.cut(name)) else values
            if isinstance(own, Quantized):
                return rpc.Replace(change, name, quantized=own)
            return rpc.Replace(change, name, own)

        return self._prepare(order)

    def _prepare(self, order: Callable[[int, Shard], rpc.RpcRequest | None]) -> WeightChange:
        change = _Change(self._workers, next(self._numbers))
        self._workers.ask("weights", lambda shard: order(change.number, shard))
        return change


def _names(matrix: Matrix) -> list[str]:
    return cast(list[str], matrix)
