"""The tensors in a GGUF model's files, under GGUF's own names."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HostArray, HostMatrix
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import Header, damaged, read_header, unsupported
from headrace.models.loading.gguf.blocks import OTHER_TYPES, TYPES, TensorType, unpack
from headrace.models.loading.gguf.files import parts
from headrace.models.loading.storage import Precision
from headrace.models.loading.tensors import TensorFile


class Stored(Struct, frozen=True):
    name: str
    file: TensorFile
    offset: int
    type: TensorType
    shape: tuple[int, ...]

    def nbytes(self, precision: Precision) -> int:
        """Once loaded. What is quantised already stays as it is."""
        values, packing = math.prod(self.shape), self.type.packing
        return int(values * packing.scheme.bits_per_weight / 8) if packing else precision.nbytes(values)

    def read(self, paired_rows: int | None = None) -> HostMatrix:
        """In each head of `paired_rows`, the rows that rope turns together go from adjacent to half a head apart."""
        kind = self.type
        blocks: HostArray = self.file.read(self.offset, kind.block, (*self.shape[:-1], self.shape[-1] // kind.values))
        if paired_rows:
            blocks = blocks[np.arange(len(blocks)).reshape(-1, paired_rows // 2, 2).swapaxes(1, 2).ravel()]
        if kind.packing is None:
            return blocks
        values = unpack(blocks, kind.values, kind.packing)
        if not all(np.isfinite(part).all() for part in (values.scales, values.offsets) if part is not None):
            raise damaged(self.file.path, f"{self.name} has a scale that is not finite")
        return values


class _Split(Struct):
    no: int = 0
    count: int = 1


def stored_tensors(first: Header) -> dict[str, Stored]:
    """Those of every part, each known to be of a supported type and to lie within its file."""
    paths, tensors = parts(first.path), {}
    for index, path in enumerate(paths):
        header = read_header(path) if index else first
        split = header.section("split.", _Split)
        if (split.no, split.count or 1) != (index, len(paths)):
            raise LaunchError(
                f"{path} is part {split.no + 1} of {split.count}, but its name does not say so: "
                "a split model's files must end in -00001-of-0000N.gguf and so on"
            )
        for stored in _tensors_in(header):
            if stored.name in tensors:
                raise damaged(path, f"{stored.name} occurs twice")
            tensors[stored.name] = stored
    return tensors


def _tensors_in(header: Header) -> Iterator[Stored]:
    file, end = TensorFile(header.path), header.data_start
    for name, info in sorted(header.tensors.items(), key=lambda item: item[1].offset):
        kind, start = TYPES.get(info.type), header.data_start + info.offset
        if kind is None:
            supported = ", ".join(each.name for each in TYPES.values())
            raise unsupported(
                header.path, f"type {OTHER_TYPES.get(info.type, info.type)}, which {name} has,", supported
            )
        if kind.packing and len(info.shape) != 2:
            raise unsupported(header.path, f"type {kind.name} for {name}, which is no matrix,")
        if info.shape[-1] % kind.values or 0 in info.shape:
            raise damaged(header.path, f"{name} has shape {list(info.shape)}, which {kind.name} cannot hold")
        if start < end:
            raise damaged(header.path, f"{name} overlaps another tensor")
        end = start + math.prod(info.shape) // kind.values * kind.block.itemsize
        if end > header.file_size:
            raise damaged(header.path, f"{name} runs past the end of the file")
        yield Stored(name, file, start, kind, info.shape)
