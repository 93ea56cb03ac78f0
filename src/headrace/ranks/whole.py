"""The shards' weights as if they were whole, so that updates and adapters need not know of ranks."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import Change, HostMatrix, LowRank, Matrix, Ops, Vector
from headrace.backends.quantized import Quantized, dense
from headrace.models.held import Held, HeldMatrix, HeldVector
from headrace.models.storage import Storage
from headrace.models.tensors import TensorSource
from headrace.ranks import orders
from headrace.ranks.crew import Crew
from headrace.ranks.layout import Shard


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
        if isinstance(held, HeldVector):
            wholes[held] = HeldVector(Vector(name), 0, widen(dense(source.read(name, shape))).copy())
        else:
            names = handles.setdefault(id(held.matrix), [""] * held.parts)
            names[held.part] = name
            storage = _Unconverted(held.storage.dtype, held.storage.scheme)
            wholes[held] = HeldMatrix(
                Matrix(names), held.part, held.parts, (shape[0], shape[1]), storage, held.adaptable
            )
    return {name: wholes[held] for name, held in own.items()}


class _Change:
    """Prepared on every rank, which all forget it when this is dropped."""

    def __init__(self, crew: Crew, number: int) -> None:
        self.number = number
        self._crew = crew
        weakref.finalize(self, crew.forget, number)

    def __call__(self) -> None:
        """In the steps' lane, so that it falls between the same two steps everywhere."""
        self._crew.ask("steps", lambda _: orders.Apply(self.number))


class WholeOps:
    """What `LiveOps` adds to `Ops`, for the handles of `whole_held`."""

    def __init__(self, crew: Crew, held: Mapping[str, Held]) -> None:
        self._crew = crew
        self._held = held
        self._numbers = count()

    def replacement(self, matrix: Matrix, part: int, values: HostMatrix) -> Change:
        return self._replacement(_names(matrix)[part], values)

    def assignment(self, vector: Vector, start: int, values: NDArray[np.float32]) -> Change:
        return self._replacement(cast(str, vector), values)

    def adaptation(self, matrix: Matrix, slot: int, parts: Sequence[LowRank | None]) -> Change:
        def order(change: int, shard: Shard) -> orders.Order:
            pairs = zip(map(shard.cut, _names(matrix)), parts, strict=True)
            own = [cut.of_adapter(pair) if cut and pair else pair for cut, pair in pairs]
            return orders.Adapt(change, _names(matrix)[0], slot, own)

        return self._prepare(order)

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        name = _names(matrix)[part]
        outputs, inputs = self._held[name].shape
        whole = np.empty((min(rows, outputs), inputs), np.float32)

        def order(shard: Shard) -> orders.Order | None:
            cut = shard.cut(name)
            own = len(whole[cut.index]) if cut else len(whole) * (shard.rank == 0)
            return orders.ReadRows(name, own) if own else None

        for shard, values in self._crew.ask("weights", order):
            whole[cut.index if (cut := shard.cut(name)) else ...] = values
        return whole

    def stow(self, matrices: Sequence[Matrix]) -> Change:
        """All of them, whichever are named. If one rank cannot, the others take theirs back."""
        restore = _Change(self._crew, next(self._numbers))
        try:
            self._crew.ask("weights", lambda _: orders.Stow(restore.number))
        except Exception:
            restore()
            raise
        return restore

    def _replacement(self, name: str, values: HostMatrix) -> Change:
        def order(change: int, shard: Shard) -> orders.Order | None:
            if not shard.holds(name):
                return None
            own = cut.of(values) if (cut := shard.cut(name)) else values
            if isinstance(own, Quantized):
                return orders.Replace(change, name, quantized=own)
            return orders.Replace(change, name, own)

        return self._prepare(order)

    def _prepare(self, order: Callable[[int, Shard], orders.Order | None]) -> Change:
        change = _Change(self._crew, next(self._numbers))
        self._crew.ask("weights", lambda shard: order(change.number, shard))
        return change


def _names(matrix: Matrix) -> list[str]:
    return cast(list[str], matrix)
