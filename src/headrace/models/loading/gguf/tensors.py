"""A GGUF model's tensors, under the names and in the shapes that the model loads."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from headrace.backends.ops import HostMatrix
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.loading.gguf.lazy_tensors import LazyTensor
from headrace.models.weights.mapping import MappedTensor, Shape
from headrace.models.weights.storage import Precision


class GgufTensors:
    """Implements `Tensors` for a GGUF model. `originals` has the tensors under their names in transformers."""

    def __init__(self, path: Path, originals: Mapping[str, LazyTensor], architecture: Architecture) -> None:
        self._path = path
        self._mapping: dict[str, tuple[LazyTensor, MappedTensor]] = {
            mapped.name: (tensor, mapped)
            for name, tensor in originals.items()
            for mapped in architecture.map_weights(name, tensor.shape)
        }
        # Caches the last original, because the tensors that are mapped from one are read consecutively.
        self._last: tuple[LazyTensor, HostMatrix] | None = None
        self.unread = set(self._mapping)

    def __contains__(self, name: str) -> bool:
        return name in self._mapping

    def shapes(self) -> dict[str, Shape]:
        return {name: mapped.shape for name, (_, mapped) in self._mapping.items()}

    def nbytes(self, precision: Precision) -> int:
        def size(tensor: LazyTensor, mapped: MappedTensor) -> int:
            count, bits = math.prod(mapped.shape), tensor.bits_per_weight
            return int(count * bits / 8) if bits else precision.nbytes(count)

        return sum(size(*each) for each in self._mapping.values())

    def read(self, name: str, shape: Shape) -> HostMatrix:
        if name not in self._mapping:
            # A GGUF file may omit any single bias, but a config field such as `attention_bias` makes the model load the
            # biases of several projections. The missing biases are zero.
            if name.endswith(".bias"):
                return np.zeros(shape, np.float32)
            raise LaunchError(f"{self._path} has no tensor for {name}, which its metadata calls for")
        tensor, mapped = self._mapping[name]
        if mapped.shape != shape:
            shapes = f"shape {list(mapped.shape)}, but the metadata implies {list(shape)}"
            raise LaunchError(f"{tensor.source.file.path}: {name} from {tensor.source.name} has {shapes}")
        self.unread.discard(name)
        if mapped.shape == tensor.shape:
            return mapped.extract(tensor.read())
        if self._last is None or self._last[0] is not tensor:
            self._last = None  # frees the previous tensor before the next is read
            self._last = tensor, tensor.read()
        return mapped.extract(self._last[1])
