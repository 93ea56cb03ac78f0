"""The device state that outlives a step, and the context of one forward pass."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from headrace.backends.backend import Batch, KvShape
from headrace.backends.cuda.batch_layout import BatchTables
from headrace.backends.cuda.kernels.rope import RopeParams, cos_sin_for
from headrace.backends.cuda.recurrent import StatePool
from headrace.backends.cuda.staging import StagingBuffer
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for


class DeviceState:
    """The KV pools, state slots, page tables and last sampled tokens, which stay on the device between steps."""

    def __init__(
        self, torch_device: torch.device, kv: KvShape, limits: Limits, activations: torch.dtype, full: bool
    ) -> None:
        """Allocates the pools. If `full` is false, each has one usable page or slot, which is enough to measure a step.

        Every pool ends with a scratch page, which the padding rows of a step write to.
        """
        dtype = torch.bfloat16 if activations == torch.bfloat16 else torch.float16
        batch_slots = limits.max_running_requests
        self.shape = kv
        self.kv: list[torch.Tensor] = []  # for each group: [layer, key or value, page, KV head, slot, head size]
        self.layer_groups: dict[int, int] = {}
        self.layer_kv: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # views of each layer's keys and values
        self.recurrent: StatePool | None = None  # the recurrent group's entry in `kv` has no layers
        for index, (group, spec) in enumerate(zip(kv.groups, limits.pools, strict=True)):
            if group.state:
                slots = spec if full else replace(spec, state_slots=1)
                self.recurrent = StatePool(torch_device, index, group, slots, batch_slots if full else 1)
                self.kv.append(torch.empty((0, 1, 1), device=torch_device))
                continue
            heads, pages = group.heads, pages_for(spec.tokens) if full else 1
            copies = 1 if heads.latent else 2  # a latent key holds its value
            shape = len(group.layers), copies, pages + 1, heads.kv, PAGE_TOKENS, heads.size
            self.kv.append(pool := torch.empty(shape, dtype=dtype, device=torch_device))
            for at, layer in enumerate(group.layers):
                self.layer_groups[layer], self.layer_kv[layer] = index, (pool[at, 0], pool[at, -1])
        tables = len(self.kv), batch_slots, pages_for(limits.max_request_tokens)
        self.page_tables = torch.zeros(tables, dtype=torch.int32, device=torch_device)
        self.group_tables = self.page_tables.unbind()
        self.last_tokens = torch.zeros(
            batch_slots, dtype=torch.int32, device=torch_device
        )  # each batch slot's last token


class DeviceEmbeddings(NamedTuple):
    indexes: torch.Tensor
    values: torch.Tensor


def upload_input_embeddings(batch: Batch, staging: StagingBuffer) -> DeviceEmbeddings | None:
    if batch.input_embeddings is None:
        return None
    return DeviceEmbeddings(
        staging.upload(batch.input_embeddings.indexes.astype(np.int64)), staging.upload(batch.input_embeddings.values)
    )


@dataclass(slots=True)
class StepContext:
    """What a `Context` handle holds during one forward pass."""

    state: DeviceState
    tables: BatchTables
    input_embeddings: DeviceEmbeddings | None = None
    _cos_sin: dict[RopeParams, torch.Tensor] = field(default_factory=dict)

    def slots(self, layer: int) -> torch.Tensor:
        """Returns each token's slot in the layer's KV pool."""
        return self.tables.slots[self.state.layer_groups[layer]]

    def cos_sin(self, rotation: RopeParams) -> torch.Tensor:
        if rotation not in self._cos_sin:
            self._cos_sin[rotation] = cos_sin_for(self.tables.tokens, rotation)
        return self._cos_sin[rotation]
