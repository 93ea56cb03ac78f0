"""A layer's experts. They stay ordinary matrices, which the kernels find through tables of addresses."""

from collections.abc import Sequence
from typing import cast

import torch

from headrace.backends.cuda.device import Chip
from headrace.backends.cuda.kernels import activations, fused_moe
from headrace.backends.cuda.weights import DeviceMatrix, values_of
from headrace.backends.ops import Expert, GatedActivation, MoeRouting


class DeviceMixture:
    def __init__(self, members: Sequence[Expert], routing: MoeRouting, activation: GatedActivation) -> None:
        self._routing = routing
        self._activation = activation
        self._sides = (
            [(cast(DeviceMatrix, each.up), values_of(each.up_bias)) for each in members],
            [(cast(DeviceMatrix, each.down), values_of(each.down_bias)) for each in members],
        )
        shape, place = (len(members), fused_moe.ADDRESS_COLUMNS.value), self._sides[0][0][0].values.device
        self._addresses = [torch.empty(shape, dtype=torch.int64, device=place) for _ in self._sides]
        self.locate()

    def locate(self) -> None:
        """Call it whenever the matrices have moved."""
        for table, side in zip(self._addresses, self._sides, strict=True):
            tensors = ((*matrix.bands[0], bias) for matrix, bias in side)
            table.copy_(torch.tensor([[0 if each is None else each.data_ptr() for each in row] for row in tensors]))

    def add_to(
        self, stream: torch.Tensor, chip: Chip, x: torch.Tensor, logits: torch.Tensor, live: torch.Tensor
    ) -> None:
        """`x` has the dtype that quantised experts compute in."""
        routes = fused_moe.route(logits, live, self._routing, values_of(self._routing.bias))

        def multiply(side: int, rows: torch.Tensor) -> torch.Tensor:
            matrix, bias = self._sides[side][0]
            stack = fused_moe.Stack(self._addresses[side], matrix.bands[0], matrix.schemes[0], bias)
            return fused_moe.multiply_experts(chip, rows.to(matrix.dtype or rows.dtype), routes, stack)

        fused_moe.combine(stream, multiply(1, activations.gate(multiply(0, x), self._activation)), routes)
