"""A weight update that has been checked against the model, but not yet applied."""

import difflib
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import dequantize
from headrace.features.weight_update.incoming_tensors import IncomingTensor, Load, UpdateError
from headrace.features.weight_update.spool import Spool
from headrace.models.loading.unused_tensors import is_ignorable_tensor
from headrace.models.weights.mapping import MappedTensor
from headrace.models.weights.parameters import Parameter
from headrace.runner.host import available_memory
from headrace.runner.model import LoadedModel


class PendingUpdate:
    """Collects an update's tensors, as one loading function for each parameter that it changes.

    `add` maps the sender's names to the model's parameters, and checks the shapes. `read` later loads the tensors one
    at a time, and checks their values.
    """

    def __init__(self, model: LoadedModel) -> None:
        weights = model.weights
        self.weight_version: str | None = None
        self.abort_all = False
        self._params = weights.parameters
        self._parameters_in = model.config.architecture.parameters_in
        # Calls a loading function and caches the latest result, so that a fused tensor is read once for all its parts.
        self._load_cached = lru_cache(maxsize=1)(operator.call)
        # Each parameter's loading functions, by tensor name. A tied parameter may be sent under two names.
        self._loads: defaultdict[Parameter, dict[str, Load]] = defaultdict(dict)
        # The spool holds copies of the tensors. It moves to a file early enough to leave memory for `swap`, which
        # prepares a second copy of the weights.
        self._spool = Spool(lambda: available_memory() - 2 * weights.nbytes)

    def __len__(self) -> int:
        return len(self._loads)

    @property
    def targets(self) -> Iterable[Parameter]:
        return self._loads.keys()

    def add(self, tensors: Iterable[IncomingTensor], keep: bool, are_mapped: bool = False) -> None:
        """Checks the tensors' names and shapes, and adds the tensors to the update.

        With `keep`, their values are copied now. Otherwise the values are read from the source when the update is
        applied. A tensor replaces any earlier one of the same name.

        With `are_mapped`, the tensors have been through `map_weights` already. Mapping them again could split them
        again, because a part of a fused tensor may keep its name.
        """
        for tensor in tensors:
            name, shape = tensor.name, tensor.shape
            mapped_tensors = [MappedTensor(name, shape)] if are_mapped else self._parameters_in(name, shape)
            targets = [(mapped, param) for mapped in mapped_tensors if (param := _target(self._params, mapped, name))]
            load = self._spool.keep(dequantize(tensor.load())) if keep and targets else tensor.load
            load_fused = partial(self._load_cached, load) if len(mapped_tensors) > 1 else load
            for mapped, param in targets:
                self._loads[param][mapped.name] = partial(_load_part, mapped, load_fused)

    def end_with(self, weight_version: str | None, abort_all: bool) -> None:
        """Records the weight version to set, and whether to abort all requests, when the update is applied."""
        self.weight_version = self.weight_version if weight_version is None else weight_version
        self.abort_all |= abort_all

    def read(self) -> Iterator[tuple[str, Parameter, HostMatrix]]:
        """Loads and checks the tensors one at a time, and yields the name, the parameter and the values of each."""
        for param, loads in self._loads.items():
            (name, load), *tied = loads.items()
            values = load()
            if isinstance(values, np.ndarray) and not _is_finite(values):
                raise UpdateError(f"{name} holds a NaN or an infinity")
            for tied_name, load_tied in tied:
                if not _equal(values, load_tied()):
                    raise UpdateError(
                        f"this model ties {tied_name} to {name}, but the update gives them different values"
                    )
            yield name, param, values

    def clear(self) -> None:
        self._load_cached.cache_clear()
        self._loads.clear()
        self._spool.clear()


def find_parameter(params: Mapping[str, Parameter], name: str) -> Parameter:
    if name not in params:
        nearest = difflib.get_close_matches(name[:200], params, n=1)
        raise UpdateError(f"the model has no tensor {name[:200]!r}" + "".join(f"; the nearest is {n}" for n in nearest))
    return params[name]


def _target(params: Mapping[str, Parameter], mapped: MappedTensor, sent: str) -> Parameter | None:
    """Returns the parameter that a tensor updates, or None if the tensor can be ignored."""
    if mapped.name not in params and is_ignorable_tensor(mapped.name):
        return None
    target = find_parameter(params, mapped.name)
    if mapped.shape != target.shape:
        origin = sent if sent == mapped.name else f"{mapped.name}, taken from {sent},"
        raise UpdateError(f"{origin} has shape {list(mapped.shape)}, but the model's is {list(target.shape)}")
    return target


def _load_part(mapped: MappedTensor, load_fused: Load) -> HostMatrix:
    return mapped.extract(load_fused())


def _is_finite(values: HostArray) -> bool:
    """Checks for NaN and infinity without copying the array.

    Among floats of one sign, NaN and infinity have the largest bit patterns. If the array has a positive NaN or
    infinity, such a value is therefore its maximum when the bits are read as signed integers. The same holds for a
    negative NaN or infinity and unsigned integers. Only those two maxima need checking.
    """
    extremes = (values.view(f"{kind}{values.itemsize}").max(keepdims=True) for kind in "iu")
    return all(np.isfinite(widen(bits.view(values.dtype))).all() for bits in extremes)


def _equal(first: HostMatrix, second: HostMatrix) -> bool:
    # Compare in slices, because two whole float32 copies could raise peak memory.
    slices = zip(*(np.array_split(dequantize(values), 64) for values in (first, second)), strict=True)
    return all(np.array_equal(widen(one), widen(other)) for one, other in slices)
