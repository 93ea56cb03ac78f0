"""Runs batches through a forward pass: from a graph where every segment is short, else kernel by kernel."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

import numpy as np
import torch

from headrace.backends.backend import Batch, Forward, PendingSamplerOutput, SamplerOutput
from headrace.backends.cuda.device import Device, Event, fatal_faults, losing_device
from headrace.backends.cuda.histories import Histories
from headrace.backends.cuda.kernels.activations import activate
from headrace.backends.cuda.kv import CudaKv
from headrace.backends.cuda.layout import AdapterLimits, Layout, Pool
from headrace.backends.cuda.ops import Product
from headrace.backends.cuda.sampling import Sampled, sample
from headrace.backends.cuda.staging import Staging
from headrace.backends.cuda.state import Given, State, Step, upload_given
from headrace.backends.cuda.weights import values_of
from headrace.backends.ops import Context

# Logits exist for this many readouts at a time, however long a prompt is scored.
READOUT_BLOCK: Final = 256
# In a graph each token reads its keys anew, which is worth it for a draft and not for a prompt.
_LONGEST_IN_GRAPH: Final = 16


class _Graph(NamedTuple):
    size: int
    inputs: torch.Tensor
    replay: Callable[[], Product]


@dataclass(slots=True)
class _Launched:
    ended: Event
    blocks: list[Sampled]
    staging: Staging
    spare: list[Staging]
    sampler_output: SamplerOutput | None = None

    def wait(self) -> SamplerOutput:
        if self.sampler_output is None:
            with losing_device():
                self.ended.synchronize()
            self.sampler_output = SamplerOutput([], {})
            for block in self.blocks:
                block.add_to(self.sampler_output)
            self.staging.reset()
            self.spare.append(self.staging)
        return self.sampler_output


class CudaProgram:
    """`launch` only adds to the device's queue, whose order keeps one step's tensors safe from the next."""

    def __init__(
        self, device: Device, forward: Forward, state: State, pools: list[Pool], adapters: AdapterLimits
    ) -> None:
        self.kv, *windowed = (CudaKv(device, *group) for group in zip(state.shape.groups, state.kv, strict=True))
        self.window_kv = windowed[0] if windowed else None
        self.device_kv = None
        self._device = device
        self._run = partial(_run, forward, state)
        self._state = state
        self._adapters = adapters
        self._pools = pools
        self._graphs: list[_Graph] = []  # by rising size
        self._histories = Histories()
        self._spare = [Staging(device), Staging(device)]

    def __del__(self) -> None:
        """torch would keep the memory of the pool and the graphs for itself."""
        device = self._device
        vars(self).clear()
        with suppress(RuntimeError):  # from a device that is lost
            device.release()

    def capture(self, sizes: list[int]) -> None:
        """The largest goes first, so that the others fit in the memory that it leaves."""
        self._graphs = [self._capture(size) for size in sorted(sizes, reverse=True)][::-1]

    def launch(self, batch: Batch) -> PendingSamplerOutput:
        with fatal_faults(self._device):
            return self._launch(batch)

    def _launch(self, batch: Batch) -> PendingSamplerOutput:
        self._device.activate()
        staging = self._spare.pop() if self._spare else Staging(self._device)
        if batch.new_pages:
            places = np.array(batch.new_pages, np.int64)
            pages = staging.upload(batch.page_tables.ravel()[places])
            self._state.page_tables.view(-1).index_copy_(0, staging.upload(places), pages)
        graph = self._graph_for(batch)
        layout = Layout(batch, self._pools, self._adapters, graph.size if graph else None)
        inputs = staging.upload(layout.packed(), graph.inputs if graph else None)
        head = graph.replay() if graph else self._run(layout, inputs, upload_given(batch, staging))
        blocks = []
        for start in range(0, len(batch.logits_requests), READOUT_BLOCK):
            block = slice(start, min(start + READOUT_BLOCK, len(batch.logits_requests)))
            logits = head.weight.multiply(self._device.chip, head.x[block], values_of(head.bias), torch.float32)
            if head.cap:
                logits = activate(logits, "tanh", head.cap)
            read = (
                batch.logits_requests[block],
                layout.tokens[layout.logits_requests[block]],
                layout.ends_segment[block],
            )
            blocks.append(sample(logits, *read, self._state.drawn, self._histories, staging))
        return _Launched(self._device.mark(), blocks, staging, self._spare)

    def _graph_for(self, batch: Batch) -> _Graph | None:
        if batch.given or np.diff(batch.bounds).max() > _LONGEST_IN_GRAPH:
            return None
        index = bisect_left(
            self._graphs, max(len(batch.tokens), len(batch.logits_requests)), key=lambda graph: graph.size
        )
        return self._graphs[index] if index < len(self._graphs) else None

    def _capture(self, size: int) -> _Graph:
        none = np.zeros(0, np.int32)
        empty = Batch(none, np.zeros(1, np.int32), none, none, np.zeros((2, 1, 1), np.int32), [])
        layout = Layout(empty, self._pools, self._adapters, size)
        inputs = torch.from_numpy(layout.packed()).to(self._device.place)
        return _Graph(size, inputs, self._device.capture(partial(self._run, layout, inputs)))


def _run(forward: Forward, state: State, layout: Layout, inputs: torch.Tensor, given: Given | None = None) -> Product:
    head = forward(Context(Step(state, layout.unpack(inputs, state.shape.heads), given)))
    if not isinstance(head, Product) or head.residual is not None:
        raise ValueError("a forward pass must end with a plain linear operation over the readout rows")
    return head
