"""Weights on the device. A change copies into the tensors that graphs have recorded, in its turn in the queue."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Final, cast, overload

import numpy as np
import torch

from headrace.backends.cuda import packing
from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels import lora
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.kernels.quantized_matmul import Band, multiply_band
from headrace.backends.cuda.kernels.rows import TOKEN, TOKEN_COLUMNS, embed
from headrace.backends.ops import HostArray, HostMatrix, LoraWeights, Vector, WeightChange
from headrace.backends.quantized import Quantized, Scheme
from headrace.core.errors import HeadraceError


class DeviceVector:
    def __init__(self, values: HostArray, place: torch.device) -> None:
        self.values: Final = torch.from_numpy(values.astype(np.float32)).to(place)
        self._copies = {torch.float32: self.values}

    def as_dtype(self, dtype: torch.dtype) -> torch.Tensor:
        """cuBLAS takes a bias only in its matrix's dtype."""
        if dtype not in self._copies:
            self._copies[dtype] = self.values.to(dtype)
        return self._copies[dtype]

    def assignment(self, start: int, values: HostArray) -> WeightChange:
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
    """Neighbouring parts that are stored alike form a band. Most matrices are one."""

    def __init__(self, parts: Sequence[HostMatrix], place: torch.device) -> None:
        self._place = place
        self.inputs = parts[0].shape[1]
        self.heights = [part.shape[0] for part in parts]
        self.bands: list[Band] = []
        self.schemes: list[Scheme | None] = []  # of the bands
        self._homes: list[tuple[int, int]] = []  # each part's band, and its first row there
        for scheme, group in groupby(parts, lambda part: part.scheme if isinstance(part, Quantized) else None):
            alike = list(group)
            *firsts, rows = accumulate((part.shape[0] for part in alike), initial=0)
            self._homes += ((len(self.bands), first) for first in firsts)
            self.bands.append(packing.empty_band(alike[0], rows, place))
            self.schemes.append(scheme)
        for index, part in enumerate(parts):
            packing.fill(self._part(index), part)
        # That of its inputs, or None if it is all quantised, and takes any.
        self.dtype = next((band.values.dtype for band in self.bands if band.scales is None), None)
        self._entries: torch.Tensor | None = None  # the kernels' table, made by the first pass that can have adapters
        self._adapters: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}  # by slot: entries, what they point to

    @property
    def is_plain(self) -> bool:
        return self.schemes == [None]

    @property
    def values(self) -> torch.Tensor:
        """The weights, if it `is_plain`."""
        return self.bands[0].values

    def multiply(self, chip: Chip, x: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """No row of the result depends on another."""
        if self.is_plain:
            return matmul(chip, x, self.values, bias, dtype)
        out, first = x.new_empty((len(x), sum(self.heights)), dtype=dtype), 0
        for band, scheme in zip(self.bands, self.schemes, strict=True):
            multiply_band(chip, out, x, band, scheme, bias, first)
            first += len(band.values)
        return out

    def read_rows(self, part: int, rows: int) -> torch.Tensor:
        (band, first), count = self._homes[part], min(rows, self.heights[part])
        if self.schemes[band] is None:
            return self._part(part).values[:count].cpu().to(torch.float32, copy=True)
        tokens = torch.zeros((count, TOKEN_COLUMNS.value), dtype=torch.int32, device=self._place)
        tokens[:, TOKEN.value] = torch.arange(first, first + count, device=self._place)
        return embed(self.bands[band], self.schemes[band], self.inputs, tokens, tokens, 1).cpu()

    def replacement(self, part: int, values: HostMatrix) -> WeightChange:
        (staged,) = DeviceMatrix([values], self._place).bands

        def replace() -> None:
            for target, source in zip(self._part(part), staged, strict=True):
                if target is not None and source is not None:
                    target.copy_(source)

        return replace

    def stow(self) -> None:
        """Its adapters stay on the device."""
        self._move(torch.device("cpu"))

    def restore(self) -> None:
        self._move(self._place)

    def adaptation(self, slot: int, parts: Sequence[LoraWeights | None], dtype: torch.dtype) -> WeightChange:
        """`dtype` is that of its inputs."""
        entries, factors = np.zeros((len(parts), lora.ENTRY_COLUMNS.value), np.int64), []
        for entry, pair, height, end in zip(entries, parts, self.heights, accumulate(self.heights), strict=True):
            if pair is not None:
                factors.append(self._factors(pair, dtype))
                blocks = lora.padded_rank(len(pair.down)) // lora.RANK_BLOCK.value
                entry[:] = factors[-1].data_ptr(), blocks, end - height, height, np.float32(pair.scale).view(np.int32)
        staged = torch.from_numpy(entries).to(self._place)

        def adapt() -> None:
            self._adapters[slot] = staged, factors
            if self._entries is not None:
                self._entries[slot].copy_(staged)

        return adapt

    def add_adapters(self, product: torch.Tensor, x: torch.Tensor, groups: lora.Groups) -> None:
        if self._entries is None:
            shape = groups.slots + 1, len(self.heights), lora.ENTRY_COLUMNS.value
            self._entries = torch.zeros(shape, dtype=torch.int64, device=self._place)
            for slot, (entries, _) in self._adapters.items():
                self._entries[slot].copy_(entries)
        lora.add_low_rank(product, x, self._entries, self.heights, groups)

    def _part(self, index: int) -> Band:
        band, first = self._homes[index]
        return _changed(self.bands[band], lambda tensor: tensor[first : first + self.heights[index]])

    def _move(self, place: torch.device) -> None:
        self.bands = [_changed(band, lambda tensor: tensor.to(place, copy=True)) for band in self.bands]

    def _factors(self, pair: LoraWeights, dtype: torch.dtype) -> torch.Tensor:
        padding = 0, 0, 0, lora.padded_rank(len(pair.down)) - len(pair.down)
        halves = (half.to(dtype) for half in (packing.on_host(pair.down), packing.on_host(pair.up).T))
        values = torch.cat([torch.nn.functional.pad(half, padding).ravel() for half in halves])
        if not values.isfinite().all():
            raise HeadraceError("the adapter holds values too large for float16; launch with --dtype bfloat16")
        return values.to(self._place)


def _changed(band: Band, change: Callable[[torch.Tensor], torch.Tensor]) -> Band:
    return Band._make(None if tensor is None else change(tensor) for tensor in band)
