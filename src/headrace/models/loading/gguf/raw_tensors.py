"""The tensors in a GGUF model's files, under GGUF's own names."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostArray, HostMatrix
from headrace.backends.quantized import dequantize
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, damaged, read_header, unsupported
from headrace.models.loading.gguf.blocks import TYPES, UNSUPPORTED_TYPES, TensorType, unpack
from headrace.models.loading.gguf.files import split_paths
from headrace.models.weights.tensors import TensorFile


class RawTensor(Struct, frozen=True):
    """The location, type and shape of one tensor in a GGUF file, or of a part of one.

    A quantized tensor is a matrix, or a stack of matrices such as [experts, rows, columns]. Each row is a whole number
    of blocks, so rows can be selected and reordered without touching their codes.
    """

    name: str
    file: TensorFile
    offset: int
    type: TensorType
    shape: tuple[int, ...]
    # The distance in bytes between the matrices of a stack, if `split` left gaps between them.
    stride: int | None = None

    @property
    def bits_per_weight(self) -> float | None:
        """The size of a weight once loaded, or None for a float type."""
        return self.type.block_format.scheme.bits_per_weight if self.type.block_format else None

    def expect_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            shapes = f"shape {list(self.shape)}, but the metadata implies {list(shape)}"
            raise LaunchError(f"{self.file.path}: {self.name} has {shapes}")

    def split(self, sizes: Mapping[str, int]) -> dict[str, "RawTensor"]:
        """Splits the rows into consecutive parts of the given sizes. In a stack, it splits the rows of each matrix."""
        stack, row = (self.shape[:1], self.shape[2:]) if len(self.shape) > 2 else ((), self.shape[1:])
        self.expect_shape((*stack, sum(sizes.values()), *row))
        row_bytes, stride = self.type_bytes(row), self.type_bytes(self.shape[1:]) if stack else None
        starts = accumulate(sizes.values(), initial=0)
        return {
            name: replace(self, offset=self.offset + start * row_bytes, shape=(*stack, size, *row), stride=stride)
            for (name, size), start in zip(sizes.items(), starts, strict=False)
        }

    def unstack(self, count: int) -> list["RawTensor"]:
        """Splits the first axis, which must have `count` entries."""
        shape = self.shape[1:]
        self.expect_shape((count, *(shape or (1,))))
        stride = self.stride or self.type_bytes(shape)
        return [replace(self, offset=self.offset + index * stride, shape=shape, stride=None) for index in range(count)]

    def type_bytes(self, shape: tuple[int, ...]) -> int:
        """Returns the size in the file of an array of this tensor's type."""
        return math.prod(shape) // self.type.block_size * self.type.block.itemsize

    def read(self, row_order: NDArray[np.intp] | None = None) -> HostMatrix:
        """Reads the tensor, or the rows in `row_order`. A quantized stack comes out as one matrix of all its rows."""
        assert self.stride is None
        tensor_type = self.type
        blocks: HostArray = self.file.read(
            self.offset, tensor_type.block, (*self.shape[:-1], self.shape[-1] // tensor_type.block_size)
        )
        if row_order is not None:
            blocks = blocks[row_order]
        if tensor_type.block_format is None:
            return blocks
        values = unpack(blocks.reshape(-1, blocks.shape[-1]), tensor_type.block_format)
        if not values.is_finite():
            raise damaged(self.file.path, f"{self.name} has a scale that is not finite")
        return values

    def read_floats(self) -> NDArray[np.float32]:
        return widen(dequantize(self.read())).reshape(self.shape)


class _SplitInfo(Struct):
    no: int = 0
    count: int = 1


def read_raw_tensors(first: GgufHeader) -> dict[str, RawTensor]:
    """Returns the tensors of all parts, after checking that each has a supported type and lies within its file."""
    paths, tensors = split_paths(first.path), {}
    for index, path in enumerate(paths):
        header = read_header(path) if index else first
        split = header.section("split.", _SplitInfo)
        if (split.no, split.count or 1) != (index, len(paths)):
            raise LaunchError(
                f"{path} is part {split.no + 1} of {split.count}, but its name does not say so: "
                "a split model's files must end in -00001-of-0000N.gguf and so on"
            )
        for tensor in _tensors_in(header):
            if tensor.name in tensors:
                raise damaged(path, f"{tensor.name} occurs twice")
            tensors[tensor.name] = tensor
    return tensors


def _tensors_in(header: GgufHeader) -> Iterator[RawTensor]:
    file, end = TensorFile(header.path), header.data_start
    for name, info in sorted(header.tensors.items(), key=lambda item: item[1].offset):
        tensor_type, start = TYPES.get(info.type), header.data_start + info.offset
        if tensor_type is None:
            supported = ", ".join(each.name for each in TYPES.values())
            raise unsupported(
                header.path, f"type {UNSUPPORTED_TYPES.get(info.type, info.type)}, which {name} has,", supported
            )
        if tensor_type.block_format and len(info.shape) < 2:
            raise unsupported(header.path, f"type {tensor_type.name} for {name}, which is not a matrix,")
        if info.shape[-1] % tensor_type.block_size or 0 in info.shape:
            raise damaged(header.path, f"{name} has shape {list(info.shape)}, which {tensor_type.name} cannot hold")
        if start < end:
            raise damaged(header.path, f"{name} overlaps another tensor")
        tensor = RawTensor(name, file, start, tensor_type, info.shape)
        end = start + tensor.type_bytes(info.shape)
        if end > header.file_size:
            raise damaged(header.path, f"{name} runs past the end of the file")
        yield tensor
