"""Runs the stages of a vision encoder eagerly, on the same stream as the steps."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.backend import Batch, Forward
from headrace.backends.cuda.batch_layout import NO_ADAPTERS, BatchLayout, GroupLayout
from headrace.backends.cuda.device import CudaDevice, fatal_faults, wait_errors_are_fatal
from headrace.backends.cuda.ops import CudaOps
from headrace.backends.cuda.staging import StagingBuffer
from headrace.backends.cuda.state import DeviceState, StepContext, upload_input_embeddings
from headrace.backends.ops import Context


class CudaEncoder:
    def __init__(
        self, device: CudaDevice, ops: CudaOps, stages: Sequence[Forward], state: DeviceState, groups: list[GroupLayout]
    ) -> None:
        self._device = device
        self._ops = ops
        self._stages = stages
        self._state = state
        self._groups = groups
        self._staging = StagingBuffer(device)

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        state, staging = self._state, self._staging
        self._device.activate()
        staging.reset()
        with fatal_faults(self._device):
            batch_slots, pages = np.minimum(batch.page_tables.shape[1:], state.page_tables.shape[1:]).tolist()
            state.page_tables[:, :batch_slots, :pages] = staging.upload(batch.page_tables[:, :batch_slots, :pages])
            layout = BatchLayout(batch, self._groups, NO_ADAPTERS)
            tables = layout.unflatten(staging.upload(layout.flatten()))
            output = self._stages[stage](Context(StepContext(state, tables, upload_input_embeddings(batch, staging))))
            values = staging.download(self._ops.materialize(output).float())
        with wait_errors_are_fatal():
            self._device.record_event().synchronize()
        return cast(NDArray[np.float32], values.copy())
