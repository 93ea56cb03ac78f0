"""What the operations of a pass share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from headrace.backends.backend import Batch, KvShape
from headrace.backends.cuda.kernels.rope import Rotation, turns_for
from headrace.backends.cuda.layout import Tables
from headrace.backends.cuda.staging import Staging
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for


class State:
    """What stays on the device from one step to the next."""

    def __init__(self, place: torch.device, kv: KvShape, limits: Limits, activations: torch.dtype, full: bool) -> None:
        """Unless `full`, a pool has one page to use. Each ends with a scratch page, which padding writes to."""
        dtype = torch.bfloat16 if activations == torch.bfloat16 else torch.float16
        heads, rows = kv.heads, limits.max_running_requests
        pages = map(pages_for, (limits.max_total_tokens, limits.max_window_tokens) if full else (1, 1))
        page = heads.kv, PAGE_TOKENS, heads.size
        self.shape = kv
        # For each group: [layer, key or value, page, KV head, slot, head size]. A latent key holds its value.
        self.kv = [
            torch.empty((group.layers, 1 if heads.latent else 2, count + 1, *page), dtype=dtype, device=place)
            for group, count in zip(kv.groups, pages, strict=False)
        ]
        self.groups = [kv.place(layer)[0] for layer in range(kv.layers)]
        layers = (self.kv[group][index] for group, index in map(kv.place, range(kv.layers)))
        self.pool = [(layer[0], layer[-1]) for layer in layers]  # views of each layer's keys and values
        tables = len(self.kv), rows, pages_for(limits.max_request_tokens)
        self.page_tables = torch.zeros(tables, dtype=torch.int32, device=place)
        self.group_tables = self.page_tables.unbind()
        self.drawn = torch.zeros(rows, dtype=torch.int32, device=place)  # each row's last token


class Given(NamedTuple):
    indexes: torch.Tensor
    values: torch.Tensor


def upload_given(batch: Batch, staging: Staging) -> Given | None:
    if batch.given is None:
        return None
    return Given(staging.upload(batch.given.indexes.astype(np.int64)), staging.upload(batch.given.values))


@dataclass(slots=True)
class Step:
    """What a `Context` holds, for one pass."""

    state: State
    tables: Tables
    given: Given | None = None
    _turns: dict[Rotation, torch.Tensor] = field(default_factory=dict)

    def turns(self, rotation: Rotation) -> torch.Tensor:
        if rotation not in self._turns:
            self._turns[rotation] = turns_for(self.tables.tokens, rotation)
        return self._turns[rotation]
