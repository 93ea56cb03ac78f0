"""An update that has been checked against the model, and not yet applied."""

import difflib
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import dense
from headrace.features.weight_update.incoming_tensors import IncomingTensor, Load, UpdateError
from headrace.features.weight_update.spool import Spool
from headrace.models.loading.parameters import Held, is_often_unused
from headrace.models.loading.weight_mapping import Piece
from headrace.runner.host import available_memory
from headrace.runner.model import LoadedModel


class PendingUpdate:
    def __init__(self, model: LoadedModel) -> None:
        weights = model.weights
        self.weight_version: str | None = None
        self.abort_all = False
        self._held = weights.held
        self._pieces = model.config.architecture.pieces
        self._latest = lru_cache(maxsize=1)(operator.call)  # a tensor's pieces are read one after another
        self._loads: defaultdict[Held, dict[str, Load]] = defaultdict(dict)  # a tied pair has two names
        self._spool = Spool(lambda: available_memory() - 2 * weights.nbytes)  # the staged copy comes first

    def __len__(self) -> int:
        return len(self._loads)

    @property
    def targets(self) -> Iterable[Held]:
        return self._loads.keys()

    def add(self, tensors: Iterable[IncomingTensor], keep: bool) -> None:
        """Without `keep`, they are read only when the update is applied. A name that comes again replaces itself."""
        for tensor in tensors:
            pieces = self._pieces(tensor.name, tensor.shape)
            targets = [(piece, held) for piece in pieces if (held := _target(self._held, piece, tensor.name))]
            load = self._spool.keep(dense(tensor.load())) if keep and targets else tensor.load
            whole = partial(self._latest, load) if len(pieces) > 1 else load
            for piece, held in targets:
                self._loads[held][piece.name] = partial(_take, piece, whole)

    def end_with(self, weight_version: str | None, abort_all: bool) -> None:
        self.weight_version = self.weight_version if weight_version is None else weight_version
        self.abort_all |= abort_all

    def read(self) -> Iterator[tuple[str, Held, HostMatrix]]:
        for held, loads in self._loads.items():
            (name, load), *twins = loads.items()
            values = load()
            if isinstance(values, np.ndarray) and not _is_finite(values):
                raise UpdateError(f"{name} holds a NaN or an infinity")
            for twin, load_twin in twins:
                if not _equal(values, load_twin()):
                    raise UpdateError(f"this model ties {twin} to {name}, but the update gives them different values")
            yield name, held, values

    def clear(self) -> None:
        self._latest.cache_clear()
        self._loads.clear()
        self._spool.clear()


def find_held(held: Mapping[str, Held], name: str) -> Held:
    if name not in held:
        nearest = difflib.get_close_matches(name[:200], held, n=1)
        raise UpdateError(f"the model has no tensor {name[:200]!r}" + "".join(f"; the nearest is {n}" for n in nearest))
    return held[name]


def _target(held: Mapping[str, Held], piece: Piece, sent: str) -> Held | None:
    if piece.name not in held and is_often_unused(piece.name):
        return None
    target = find_held(held, piece.name)
    if piece.shape != target.shape:
        origin = sent if sent == piece.name else f"{piece.name}, taken from {sent},"
        raise UpdateError(f"{origin} has shape {list(piece.shape)}, but the model's is {list(target.shape)}")
    return target


def _take(piece: Piece, whole: Load) -> HostMatrix:
    return piece.of(whole())


def _is_finite(values: HostArray) -> bool:
    """As integers, floats of one sign sort with the infinity and the NaNs last. This is fast, and copies nothing."""
    extremes = (values.view(f"{kind}{values.itemsize}").max(keepdims=True) for kind in "iu")
    return all(np.isfinite(widen(bits.view(values.dtype))).all() for bits in extremes)


def _equal(first: HostMatrix, second: HostMatrix) -> bool:
    # In slices, since two whole float32 copies could set the peak.
    slices = zip(*(np.array_split(dense(values), 64) for values in (first, second)), strict=True)
    return all(np.array_equal(widen(one), widen(other)) for one, other in slices)
