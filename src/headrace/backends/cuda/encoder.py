"""Runs the stages of a vision tower, kernel by kernel and in the steps' queue."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import Batch, Forward
from headrace.backends.cuda.device import Device, fatal_faults, losing_device
from headrace.backends.cuda.layout import NO_ADAPTERS, Layout, Pool
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.cuda.staging import Staging
from headrace.backends.cuda.state import State, Step, upload_given
from headrace.backends.ops import Context


class CudaEncoder:
    def __init__(self, device: Device, ops: CudaOps, stages: Sequence[Forward], state: State, pool: Pool) -> None:
        self._device = device
        self._ops = ops
        self._stages = stages
        self._state = state
        self._pool = pool
        self._staging = Staging(device)

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        state, staging = self._state, self._staging
        self._device.activate()
        staging.reset()
        with fatal_faults(self._device):
            rows, pages = np.minimum(batch.page_tables.shape[1:], state.page_tables.shape[1:]).tolist()
            state.page_tables[0, :rows, :pages] = staging.upload(batch.page_tables[0, :rows, :pages])
            layout = Layout(batch, [self._pool], NO_ADAPTERS)
            tables = layout.unpack(staging.upload(layout.packed()), state.shape.heads)
            output = self._stages[stage](Context(Step(state, tables, upload_given(batch, staging))))
            values = staging.download(self._ops.dense(output).float())
        with losing_device():
            self._device.mark().synchronize()
        return cast(NDArray[np.float32], values.copy())
