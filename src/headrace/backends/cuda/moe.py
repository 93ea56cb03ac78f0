"""The experts of a MoE layer. They stay separate matrices, which the kernels find through tables of addresses."""

from collections.abc import Sequence
from typing import cast

import torch

from headrace.backends.cuda.device import GpuSpec
from headrace.backends.cuda.kernels import activations, fused_moe
from headrace.backends.cuda.weights import DeviceMatrix, values_of
from headrace.backends.ops import Expert, ExpertActivation, MoeRouting

_UP, _DOWN = 0, 1  # the indexes of the two projections


class DeviceMoe:
    def __init__(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> None:
        self._routing = routing
        self._activation = activation
        self._projections = (
            [(cast(DeviceMatrix, each.up), values_of(each.up_bias)) for each in experts],
            [(cast(DeviceMatrix, each.down), values_of(each.down_bias)) for each in experts],
        )
        shape = len(experts), fused_moe.ADDRESS_COLUMNS.value
        torch_device = cast(DeviceMatrix, experts[0].up).values.device
        # Each projection has a table for each of its slabs. A gate and an up matrix of different schemes are two slabs.
        self._addresses = [
            [torch.empty(shape, dtype=torch.int64, device=torch_device) for _ in projection[0][0].slabs]
            for projection in self._projections
        ]
        self.update_addresses()

    def update_addresses(self) -> None:
        """Rewrites the address tables. Call it whenever the matrices have moved."""
        for tables, projection in zip(self._addresses, self._projections, strict=True):
            for slab, table in enumerate(tables):
                tensors = ((*matrix.slabs[slab], bias) for matrix, bias in projection)
                table.copy_(torch.tensor([[0 if each is None else each.data_ptr() for each in row] for row in tensors]))

    def add_to(
        self, residual: torch.Tensor, spec: GpuSpec, x: torch.Tensor, logits: torch.Tensor, num_valid: torch.Tensor
    ) -> None:
        """Adds the experts' weighted outputs to `residual`. Quantized experts compute in the dtype of `x`."""
        routing = self._routing
        assignment = fused_moe.route(
            logits, num_valid, routing, values_of(routing.bias), values_of(routing.expert_scales)
        )

        def multiply(projection: int, inputs: torch.Tensor) -> torch.Tensor:
            matrix, bias = self._projections[projection][0]
            slabs = zip(self._addresses[projection], matrix.slabs, matrix.schemes, strict=True)
            expert_weights = [fused_moe.ExpertWeights(*slab, bias) for slab in slabs]
            return fused_moe.multiply_experts(spec, inputs.to(matrix.dtype or inputs.dtype), assignment, expert_weights)

        up, activation = multiply(_UP, x), self._activation
        hidden = activations.activate(up, activation) if activation == "relu2" else activations.gate(up, activation)
        fused_moe.combine(residual, multiply(_DOWN, hidden), assignment)
