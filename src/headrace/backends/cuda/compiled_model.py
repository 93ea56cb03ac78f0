"""Runs batches through a forward pass: from a CUDA graph if every sequence is short, and otherwise eagerly."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

import numpy as np
import torch

from headrace.backends.backend import Batch, Forward, PendingSamplerOutput, SamplerOutput
from headrace.backends.cuda.batch_layout import AdapterLimits, BatchLayout, GroupLayout
from headrace.backends.cuda.device import CudaDevice, Event, fatal_faults, wait_errors_are_fatal
from headrace.backends.cuda.kernels.activations import activate
from headrace.backends.cuda.kv import CudaKv, CudaStateStore
from headrace.backends.cuda.ops import DeferredLinear
from headrace.backends.cuda.penalty_history import PenaltyHistories
from headrace.backends.cuda.sampling import SampledBlock, sample
from headrace.backends.cuda.staging import StagingBuffer
from headrace.backends.cuda.state import DeviceEmbeddings, DeviceState, StepContext, upload_input_embeddings
from headrace.backends.cuda.weights import values_of
from headrace.backends.ops import Context

# Logits are computed for this many rows at a time, which bounds their memory when a long prompt asks for logprobs.
LOGITS_BLOCK: Final = 256
# In a CUDA graph, every token attends as a sequence of its own, so a sequence's KV is read once for each of its tokens.
# That is worth it for a few draft tokens, but not for a prefill chunk. A batch with a longer sequence than this runs
# eagerly.
_MAX_GRAPH_SEQUENCE_TOKENS: Final = 16


class _Graph(NamedTuple):
    size: int
    inputs: torch.Tensor
    replay: Callable[[], DeferredLinear]


@dataclass(slots=True)
class _PendingOutput:
    ended: Event
    blocks: list[SampledBlock]
    staging: StagingBuffer
    spare_staging: list[StagingBuffer]
    sampler_output: SamplerOutput | None = None

    def wait(self) -> SamplerOutput:
        if self.sampler_output is None:
            with wait_errors_are_fatal():
                self.ended.synchronize()
            self.sampler_output = SamplerOutput([], {})
            for block in self.blocks:
                block.add_to(self.sampler_output)
            self.staging.reset()
            self.spare_staging.append(self.staging)
        return self.sampler_output


class CudaCompiledModel:
    """A forward pass with its KV pools and CUDA graphs.

    `launch` uploads the batch's tables, and replays the smallest graph that fits or else runs the pass eagerly. It then
    computes logits and samples, `LOGITS_BLOCK` rows at a time. All of this is only queued on the stream, whose order
    keeps a step from overwriting the previous one's tensors. The result's `wait` blocks until the step has ended.
    """

    def __init__(
        self,
        device: CudaDevice,
        forward: Forward,
        state: DeviceState,
        groups: list[GroupLayout],
        adapters: AdapterLimits,
    ) -> None:
        self.pools = [
            CudaStateStore(device, group, layout.states.states) if layout.states else CudaKv(device, group, pool)
            for group, pool, layout in zip(state.shape.groups, state.kv, groups, strict=True)
        ]
        self._device = device
        self._run = partial(_run, forward, state)
        self._state = state
        self._adapters = adapters
        self._groups = groups
        self._graphs: list[_Graph] = []  # the captured graphs, smallest first
        self._histories = PenaltyHistories()
        self._spare_staging = [StagingBuffer(device), StagingBuffer(device)]

    def __del__(self) -> None:
        """Returns the memory of the KV pool and the graphs to the driver. torch would otherwise keep it cached."""
        device = self._device
        vars(self).clear()
        with suppress(RuntimeError):  # raised if the device is lost
            device.release()

    def capture(self, sizes: list[int]) -> None:
        """Captures a graph for each size, largest first, so that the smaller ones reuse its memory."""
        self._graphs = [self._capture(size) for size in sorted(sizes, reverse=True)][::-1]

    def launch(self, batch: Batch) -> PendingSamplerOutput:
        with fatal_faults(self._device):
            return self._launch(batch)

    def _launch(self, batch: Batch) -> PendingSamplerOutput:
        self._device.activate()
        staging = self._spare_staging.pop() if self._spare_staging else StagingBuffer(self._device)
        if batch.new_pages:
            indexes = np.array(batch.new_pages, np.int64)
            pages = staging.upload(batch.page_tables.ravel()[indexes])
            self._state.page_tables.view(-1).index_copy_(0, staging.upload(indexes), pages)
        graph = self._graph_for(batch)
        layout = BatchLayout(batch, self._groups, self._adapters, graph.size if graph else None)
        inputs = staging.upload(layout.flatten(), graph.inputs if graph else None)
        head = graph.replay() if graph else self._run(layout, inputs, upload_input_embeddings(batch, staging))
        blocks = []
        for start in range(0, len(batch.logits_requests), LOGITS_BLOCK):
            block = slice(start, min(start + LOGITS_BLOCK, len(batch.logits_requests)))
            logits = head.weight.multiply(self._device.spec, head.x[block], values_of(head.bias), torch.float32)
            if head.cap:
                logits = activate(logits, "tanh", head.cap)
            block_inputs = (
                batch.logits_requests[block],
                layout.tokens[layout.logits_requests[block]],
                layout.ends_sequence[block],
            )
            blocks.append(sample(logits, *block_inputs, self._state.last_tokens, self._histories, staging))
        return _PendingOutput(self._device.record_event(), blocks, staging, self._spare_staging)

    def _graph_for(self, batch: Batch) -> _Graph | None:
        if batch.image_lookahead is not None:
            return None
        if batch.input_embeddings or np.diff(batch.query_start_loc).max() > _MAX_GRAPH_SEQUENCE_TOKENS:
            return None
        index = bisect_left(
            self._graphs, max(len(batch.tokens), len(batch.logits_requests)), key=lambda graph: graph.size
        )
        if index == len(self._graphs):
            return None
        graph, states = self._graphs[index], self._state.recurrent
        return graph if states is None or states.fits_a_graph(batch, graph.size) else None

    def _capture(self, size: int) -> _Graph:
        none = np.zeros(0, np.int32)
        empty = Batch(none, np.zeros(1, np.int32), none, none, np.zeros((len(self._groups), 1, 1), np.int32), [])
        layout = BatchLayout(empty, self._groups, self._adapters, size)
        inputs = torch.from_numpy(layout.flatten()).to(self._device.torch_device)
        return _Graph(size, inputs, self._device.capture(partial(self._run, layout, inputs)))


def _run(
    forward: Forward,
    state: DeviceState,
    layout: BatchLayout,
    inputs: torch.Tensor,
    input_embeddings: DeviceEmbeddings | None = None,
) -> DeferredLinear:
    head = forward(Context(StepContext(state, layout.unflatten(inputs), input_embeddings)))
    if not isinstance(head, DeferredLinear) or head.residual is not None:
        raise ValueError("a forward pass must end with a plain linear operation over the logits rows")
    return head
