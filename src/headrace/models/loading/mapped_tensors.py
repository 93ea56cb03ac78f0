"""Presents safetensors as a model loads them: with quantized formats decoded, names mapped and fused tensors split."""

import logging
import math

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import Quantized
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.quantization.base import QuantizedWeight
from headrace.models.quantization.methods import find_quantized_weights
from headrace.models.weights.mapping import MappedTensor, Shape
from headrace.models.weights.storage import Precision
from headrace.models.weights.tensors import Safetensors, Tensors

logger = logging.getLogger(__name__)


def map_checkpoint(files: Safetensors, architecture: Architecture) -> Tensors:
    """Returns the checkpoint's tensors under the names and shapes that `architecture` loads.

    If nothing needs mapping, this returns `files` itself, which lets a tensor-parallel rank read only its own shard.
    """
    quantized, shapes = find_quantized_weights(files, architecture.quantization_config)
    mapping: dict[str, tuple[str, MappedTensor]] = {}
    for source, shape in shapes.items():
        for mapped in architecture.parameters_in(source, shape):
            if mapped.name in mapping:
                raise LaunchError(f"{files.folder} holds the same weights as {mapping[mapped.name][0]} and as {source}")
            mapping[mapped.name] = source, mapped
    if not quantized and mapping == {name: (name, MappedTensor(name, shape)) for name, shape in files.shapes().items()}:
        return files
    return _MappedTensors(files, quantized, shapes, mapping)


class _MappedTensors:
    """Implements `Tensors` by reading each tensor's source on demand, and applying its `MappedTensor` transform."""

    def __init__(
        self,
        files: Safetensors,
        quantized: dict[str, QuantizedWeight],
        source_shapes: dict[str, Shape],
        mapping: dict[str, tuple[str, MappedTensor]],
    ) -> None:
        self._files, self._quantized, self._source_shapes, self._mapping = files, quantized, source_shapes, mapping
        # Caches the last source tensor, because the tensors mapped from one source are read consecutively.
        self._last: tuple[tuple[str, int | None], HostMatrix] | None = None
        self._warned = False
        self.unread = set(mapping)

    def __contains__(self, name: str) -> bool:
        return name in self._mapping

    def shapes(self) -> dict[str, Shape]:
        return {name: mapped.shape for name, (_, mapped) in self._mapping.items()}

    def nbytes(self, precision: Precision) -> int:
        def size(source: str, mapped: MappedTensor) -> int:
            count, quantized = math.prod(mapped.shape), self._quantized.get(source)
            return int(count * quantized.bits_per_weight / 8) if quantized else precision.nbytes(count)

        return sum(size(*each) for each in self._mapping.values())

    def read(self, name: str, shape: Shape) -> HostMatrix:
        if name not in self._mapping:
            raise self._files.missing_tensor_error(name)
        source, mapped = self._mapping[name]
        if mapped.shape != shape:
            origin = name if source == name else f"{name}, taken from {source},"
            raise LaunchError(
                f"{self._files.folder}: {origin} has shape {list(mapped.shape)}, but config.json implies {list(shape)}"
            )
        if self._last is None or self._last[0] != (source, mapped.expert_index):
            self._last = None  # frees the previous tensor before the next is read
            self._last = (source, mapped.expert_index), self._read_source(source, mapped.expert_index)
        self.unread.discard(name)
        return mapped.transform(self._last[1])

    def _read_source(self, name: str, index: int | None) -> HostMatrix:
        if name not in self._quantized:
            shape = self._source_shapes[name]
            if index is None:
                return self._files.read(name, shape)
            return self._files.read_part(name, shape, 0, range(index, index + 1)).reshape(shape[1:])
        values = self._quantized[name].read()
        if not (isinstance(values, Quantized) or self._warned):
            self._warned = True
            logger.warning("No quantized format represents %s exactly, so such tensors are dequantized", name)
        return values
