"""Weights on the device. A change copies into the tensors that graphs have recorded, in its turn in the queue."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Final

import numpy as np
import torch

from headrace.backends.cuda.kernels import low_rank
from headrace.backends.ops import Change, HostArray, HostMatrix, LowRank
from headrace.backends.quantized import dense
from headrace.core.errors import HeadraceError

DTYPES: Final = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def _on_host(values: HostArray) -> torch.Tensor:
    # As bytes, because torch does not know NumPy's bfloat16.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]).view(np.uint8)).view(DTYPES[values.dtype.name])


class DeviceVector:
    def __init__(self, values: HostArray, place: torch.device) -> None:
        self.values: Final = torch.from_numpy(values.astype(np.float32)).to(place)
        self._copies = {torch.float32: self.values}

    def as_dtype(self, dtype: torch.dtype) -> torch.Tensor:
        """cuBLAS takes a bias only in its matrix's dtype."""
        if dtype not in self._copies:
            self._copies[dtype] = self.values.to(dtype)
        return self._copies[dtype]

    def assignment(self, start: int, values: HostArray) -> Change:
        staged = DeviceVector(values, self.values.device).values

        def assign() -> None:
            for copy in self._copies.values():
                copy[start : start + len(staged)].copy_(staged)

        return assign


class DeviceMatrix:
    def __init__(self, parts: Sequence[HostMatrix], dtype: torch.dtype, place: torch.device) -> None:
        self._place = place
        self._heights = [part.shape[0] for part in parts]
        self.values = torch.empty((sum(self._heights), parts[0].shape[1]), dtype=dtype, device=place)
        for index, part in enumerate(parts):
            self.part(index).copy_(_on_host(dense(part)))
        self._entries: torch.Tensor | None = None  # the kernels' table, made by the first pass that can have adapters
        self._adapters: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}  # by slot: entries, what they point to

    def part(self, index: int) -> torch.Tensor:
        return self.values.split_with_sizes(self._heights)[index]

    def replacement(self, part: int, values: HostMatrix) -> Change:
        staged = DeviceMatrix([values], self.values.dtype, self._place)

        def replace() -> None:
            self.part(part).copy_(staged.values)

        return replace

    def stow(self) -> None:
        """Its adapters stay on the device."""
        self.values = self.values.to("cpu", copy=True)

    def restore(self) -> None:
        self.values = self.values.to(self._place, copy=True)

    def adaptation(self, slot: int, parts: Sequence[LowRank | None]) -> Change:
        entries, factors = np.zeros((len(parts), low_rank.ENTRY_COLUMNS.value), np.int64), []
        for entry, pair, height, end in zip(entries, parts, self._heights, accumulate(self._heights), strict=True):
            if pair is not None:
                factors.append(self._factors(pair))
                blocks = low_rank.padded_rank(len(pair.down)) // low_rank.RANK_BLOCK.value
                entry[:] = factors[-1].data_ptr(), blocks, end - height, height, np.float32(pair.scale).view(np.int32)
        staged = torch.from_numpy(entries).to(self._place)

        def adapt() -> None:
            self._adapters[slot] = staged, factors
            if self._entries is not None:
                self._entries[slot].copy_(staged)

        return adapt

    def add_adapters(self, product: torch.Tensor, x: torch.Tensor, groups: low_rank.Groups) -> None:
        if self._entries is None:
            shape = groups.slots + 1, len(self._heights), low_rank.ENTRY_COLUMNS.value
            self._entries = torch.zeros(shape, dtype=torch.int64, device=self._place)
            for slot, (entries, _) in self._adapters.items():
                self._entries[slot].copy_(entries)
        low_rank.add_low_rank(product, x, self._entries, self._heights, groups)

    def _factors(self, pair: LowRank) -> torch.Tensor:
        padding = 0, 0, 0, low_rank.padded_rank(len(pair.down)) - len(pair.down)
        halves = (half.to(self.values.dtype) for half in (_on_host(pair.down), _on_host(pair.up).T))
        values = torch.cat([torch.nn.functional.pad(half, padding).ravel() for half in halves])
        if not values.isfinite().all():
            raise HeadraceError("the adapter holds values too large for float16; launch with --dtype bfloat16")
        return values.to(self._place)
