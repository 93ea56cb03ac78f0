"""A checkpoint's tensors as its model asks for them: unpacked, renamed and taken apart."""

import logging
import math

from headrace.backends.ops import HostMatrix
from headrace.backends.quantized import Quantized
from headrace.core.errors import LaunchError
from headrace.models.architecture import Architecture
from headrace.models.loading.storage import Precision
from headrace.models.loading.tensors import Safetensors, Tensors
from headrace.models.loading.weight_mapping import Piece, Shape
from headrace.models.quantization.formats import packed_matrices
from headrace.models.quantization.matrix import Packed

logger = logging.getLogger(__name__)


def arranged(files: Safetensors, architecture: Architecture) -> Tensors:
    """`files` themselves if they need nothing, so that a rank can still read only its part of a tensor."""
    packed, shapes = packed_matrices(files, architecture.quantization_config)
    pieces: dict[str, tuple[str, Piece]] = {}
    for saved, shape in shapes.items():
        for piece in architecture.pieces(saved, shape):
            if piece.name in pieces:
                raise LaunchError(f"{files.folder} holds the same weights as {pieces[piece.name][0]} and as {saved}")
            pieces[piece.name] = saved, piece
    if not packed and pieces == {name: (name, Piece(name, shape)) for name, shape in files.shapes().items()}:
        return files
    return _Arranged(files, packed, shapes, pieces)


class _Arranged:
    def __init__(
        self,
        files: Safetensors,
        packed: dict[str, Packed],
        saved_shapes: dict[str, Shape],
        pieces: dict[str, tuple[str, Piece]],
    ) -> None:
        self._files, self._packed, self._saved_shapes, self._pieces = files, packed, saved_shapes, pieces
        self._last: tuple[tuple[str, int | None], HostMatrix] | None = None  # a tensor's pieces are asked for together
        self._expanded = False
        self.unread = set(pieces)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def shapes(self) -> dict[str, Shape]:
        return {name: piece.shape for name, (_, piece) in self._pieces.items()}

    def nbytes(self, precision: Precision) -> int:
        def size(saved: str, piece: Piece) -> int:
            count, packed = math.prod(piece.shape), self._packed.get(saved)
            return int(count * packed.bits_per_weight / 8) if packed else precision.nbytes(count)

        return sum(size(*each) for each in self._pieces.values())

    def read(self, name: str, shape: Shape) -> HostMatrix:
        if name not in self._pieces:
            raise self._files.absent(name)
        saved, piece = self._pieces[name]
        if piece.shape != shape:
            origin = name if saved == name else f"{name}, taken from {saved},"
            raise LaunchError(
                f"{self._files.folder}: {origin} has shape {list(piece.shape)}, but config.json implies {list(shape)}"
            )
        if self._last is None or self._last[0] != (saved, piece.index):
            self._last = None
            self._last = (saved, piece.index), self._saved(saved, piece.index)
        self.unread.discard(name)
        return piece.take(self._last[1])

    def _saved(self, name: str, index: int | None) -> HostMatrix:
        if name not in self._packed:
            shape = self._saved_shapes[name]
            if index is None:
                return self._files.read(name, shape)
            return self._files.read_part(name, shape, 0, range(index, index + 1)).reshape(shape[1:])
        values = self._packed[name].read()
        if not (isinstance(values, Quantized) or self._expanded):
            self._expanded = True
            logger.warning("No compact form holds %s exactly, so it and its like are expanded", name)
        return values
