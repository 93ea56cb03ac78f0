"""The tensors in a GGUF model's files, under GGUF's own names."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from headrace.backends.ops import HostArray, HostMatrix
from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, damaged, read_header, unsupported
from headrace.models.loading.gguf.blocks import TYPES, UNSUPPORTED_TYPES, TensorType, unpack
from headrace.models.loading.gguf.files import split_paths
from headrace.models.weights.storage import Precision
from headrace.models.weights.tensors import TensorFile


class RawTensor(Struct, frozen=True):
    """The location, type and shape of one tensor in a GGUF file."""

    name: str
    file: TensorFile
    offset: int
    type: TensorType
    shape: tuple[int, ...]

    def nbytes(self, precision: Precision) -> int:
        """The size once loaded. A quantized tensor keeps its format."""
        values, block_format = math.prod(self.shape), self.type.block_format
        return int(values * block_format.scheme.bits_per_weight / 8) if block_format else precision.nbytes(values)

    def read(self, unpermute_head_dim: int | None = None) -> HostMatrix:
        """Reads the tensor.

        With `unpermute_head_dim`, undoes llama.cpp's permutation of each head's rows, so that RoPE pairs are half a
        head apart and not adjacent.
        """
        tensor_type = self.type
        blocks: HostArray = self.file.read(
            self.offset, tensor_type.block, (*self.shape[:-1], self.shape[-1] // tensor_type.block_size)
        )
        if unpermute_head_dim:
            # The swap turns [heads, pairs, 2] into [heads, 2, pairs].
            row_order = np.arange(len(blocks)).reshape(-1, unpermute_head_dim // 2, 2).swapaxes(1, 2)
            blocks = blocks[row_order.ravel()]
        if tensor_type.block_format is None:
            return blocks
        values = unpack(blocks, tensor_type.block_size, tensor_type.block_format)
        if not all(np.isfinite(part).all() for part in (values.scales, values.offsets) if part is not None):
            raise damaged(self.file.path, f"{self.name} has a scale that is not finite")
        return values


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
        if tensor_type.block_format and len(info.shape) != 2:
            raise unsupported(header.path, f"type {tensor_type.name} for {name}, which is not a matrix,")
        if info.shape[-1] % tensor_type.block_size or 0 in info.shape:
            raise damaged(header.path, f"{name} has shape {list(info.shape)}, which {tensor_type.name} cannot hold")
        if start < end:
            raise damaged(header.path, f"{name} overlaps another tensor")
        end = start + math.prod(info.shape) // tensor_type.block_size * tensor_type.block.itemsize
        if end > header.file_size:
            raise damaged(header.path, f"{name} runs past the end of the file")
        yield RawTensor(name, file, start, tensor_type, info.shape)
