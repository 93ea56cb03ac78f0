"""Weights on the GPU.

An update copies into the existing tensors, in stream order, because CUDA graphs have captured their addresses.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Final, cast, overload

import numpy as np
import torch

from headrace.backends.cuda import quantization
from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels import lora
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.kernels.quantized_matmul import WeightSlab, quantized_matmul
from headrace.backends.cuda.kernels.rowwise import TOKEN, TOKEN_COLUMNS, embed
from headrace.backends.ops import HostArray, HostMatrix, LoraWeights, Vector, WeightChange
from headrace.backends.quantized import Quantized, Scheme
from headrace.core.errors import HeadraceError


class DeviceVector:
    def __init__(self, values: HostArray, torch_device: torch.device) -> None:
        self.values: Final = torch.from_numpy(values.astype(np.float32)).to(torch_device)
        self._copies = {torch.float32: self.values}

    def as_dtype(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns a cached copy in `dtype`, because cuBLAS takes a bias only in its matrix's dtype."""
        if dtype not in self._copies:
            self._copies[dtype] = self.values.to(dtype)
        return self._copies[dtype]

    def prepare_update(self, start: int, values: HostArray) -> WeightChange:
        staged = DeviceVector(values, self.values.device).values

        def assign() -> None:
            for copy in self._copies.values():
                copy[start : start + len(staged)].copy_(staged)

        return assign


@overload
def values_of(vector: Vector) -> torch.Tensor: ...
@overload
def values_of(vector: Vector | None) -> torch.Tensor | None: ...
def values_of(vector: Vector | None) -> torch.Tensor | None:
    return None if vector is None else cast(DeviceVector, vector).values


class DeviceMatrix:
    """A fused matrix on the GPU, such as the QKV projection, with its LoRA adapters.

    Its parts are stacked along their outputs. Adjacent parts with the same quantization scheme share a `WeightSlab`,
    which one kernel launch multiplies. Most matrices have a single slab.
    """

    def __init__(self, parts: Sequence[HostMatrix], torch_device: torch.device) -> None:
        self._torch_device = torch_device
        self.inputs = parts[0].shape[1]
        self.part_widths = [part.shape[0] for part in parts]
        self.slabs: list[WeightSlab] = []
        self.schemes: list[Scheme | None] = []  # one for each slab
        self._part_locations: list[tuple[int, int]] = []  # each part's slab, and its first row there
        for scheme, group in groupby(parts, lambda part: part.scheme if isinstance(part, Quantized) else None):
            alike = list(group)
            *firsts, rows = accumulate((part.shape[0] for part in alike), initial=0)
            self._part_locations += ((len(self.slabs), first) for first in firsts)
            self.slabs.append(quantization.empty_slab(alike[0], rows, torch_device))
            self.schemes.append(scheme)
        for index, part in enumerate(parts):
            quantization.fill(self._part(index), part)
        # The dtype that inputs must have, or None if every part is quantized and so accepts any.
        self.dtype = next((slab.values.dtype for slab in self.slabs if slab.scales is None), None)
        # The LoRA kernels' adapter table is made by the first pass that needs it.
        self._adapter_table: torch.Tensor | None = None
        # For each LoRA slot, this holds its entries in the adapter table, and the tensors that they point to.
        self._adapters: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}

    @property
    def is_unquantized(self) -> bool:
        return self.schemes == [None]

    @property
    def values(self) -> torch.Tensor:
        """The weights of an unquantized matrix."""
        return self.slabs[0].values

    def multiply(self, spec: GpuSpec, x: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """Returns `x @ weight.T + bias`. The result is batch-invariant: no row depends on another."""
        if self.is_unquantized:
            return matmul(spec, x, self.values, bias, dtype)
        out, first = x.new_empty((len(x), sum(self.part_widths)), dtype=dtype), 0
        for slab, scheme in zip(self.slabs, self.schemes, strict=True):
            quantized_matmul(spec, out, x, slab, scheme, bias, first)
            first += len(slab.values)
        return out

    def read_rows(self, part: int, rows: int) -> torch.Tensor:
        (slab, first), count = self._part_locations[part], min(rows, self.part_widths[part])
        if self.schemes[slab] is None:
            return self._part(part).values[:count].cpu().to(torch.float32, copy=True)
        # The embedding kernel dequantizes rows, so the row numbers are passed to it as token ids.
        tokens = torch.zeros((count, TOKEN_COLUMNS.value), dtype=torch.int32, device=self._torch_device)
        tokens[:, TOKEN.value] = torch.arange(first, first + count, device=self._torch_device)
        return embed(self.slabs[slab], self.schemes[slab], self.inputs, tokens, tokens, 1).cpu()

    def prepare_update(self, part: int, values: HostMatrix) -> WeightChange:
        (staged,) = DeviceMatrix([values], self._torch_device).slabs

        def replace() -> None:
            for target, source in zip(self._part(part), staged, strict=True):
                if target is not None and source is not None:
                    target.copy_(source)

        return replace

    def move_to_host(self) -> None:
        """Moves the weights to host memory. LoRA adapters stay on the device."""
        self._move(torch.device("cpu"))

    def move_to_device(self) -> None:
        self._move(self._torch_device)

    def prepare_lora(self, slot: int, parts: Sequence[LoraWeights | None], dtype: torch.dtype) -> WeightChange:
        """Uploads a LoRA adapter in `dtype`, that of the inputs, and returns the call that puts it in `slot`."""
        entries, lora_tensors = np.zeros((len(parts), lora.ENTRY_COLUMNS.value), np.int64), []
        for entry, pair, width, end in zip(entries, parts, self.part_widths, accumulate(self.part_widths), strict=True):
            if pair is not None:
                lora_tensors.append(self._upload_lora(pair, dtype))
                blocks = lora.padded_rank(len(pair.down)) // lora.RANK_BLOCK.value
                entry[:] = (
                    lora_tensors[-1].data_ptr(),
                    blocks,
                    end - width,
                    width,
                    np.float32(pair.scale).view(np.int32),
                )
        staged = torch.from_numpy(entries).to(self._torch_device)

        def adapt() -> None:
            self._adapters[slot] = staged, lora_tensors
            if self._adapter_table is not None:
                self._adapter_table[slot].copy_(staged)

        return adapt

    def add_adapters(self, product: torch.Tensor, x: torch.Tensor, blocks: lora.LoraBlocks) -> None:
        if self._adapter_table is None:
            shape = blocks.slots + 1, len(self.part_widths), lora.ENTRY_COLUMNS.value
            self._adapter_table = torch.zeros(shape, dtype=torch.int64, device=self._torch_device)
            for slot, (entries, _) in self._adapters.items():
                self._adapter_table[slot].copy_(entries)
        lora.add_lora(product, x, self._adapter_table, self.part_widths, blocks)

    def _part(self, index: int) -> WeightSlab:
        slab, first = self._part_locations[index]
        return _map_tensors(self.slabs[slab], lambda tensor: tensor[first : first + self.part_widths[index]])

    def _move(self, torch_device: torch.device) -> None:
        self.slabs = [_map_tensors(slab, lambda tensor: tensor.to(torch_device, copy=True)) for slab in self.slabs]

    def _upload_lora(self, pair: LoraWeights, dtype: torch.dtype) -> torch.Tensor:
        """Uploads lora_A and the transpose of lora_B as one flat tensor, with the rank of both padded with zeros."""
        padding = 0, 0, 0, lora.padded_rank(len(pair.down)) - len(pair.down)
        halves = (half.to(dtype) for half in (quantization.on_host(pair.down), quantization.on_host(pair.up).T))
        values = torch.cat([torch.nn.functional.pad(half, padding).ravel() for half in halves])
        if not values.isfinite().all():
            raise HeadraceError("the adapter holds values too large for float16; launch with --dtype bfloat16")
        return values.to(self._torch_device)


def _map_tensors(slab: WeightSlab, change: Callable[[torch.Tensor], torch.Tensor]) -> WeightSlab:
    return WeightSlab._make(None if tensor is None else change(tensor) for tensor in slab)
