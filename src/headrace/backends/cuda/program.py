"""Runs batches through a forward pass: from a graph where every segment is short, else kernel by kernel."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple

import numpy as np
import torch

from headrace.backends.backend import Batch, Forward, KvShape, PendingReadings, Readings
from headrace.backends.cuda.device import Device, DeviceLost, Event
from headrace.backends.cuda.histories import Histories
from headrace.backends.cuda.kernels.matmul import matmul
from headrace.backends.cuda.kv import CudaKv
from headrace.backends.cuda.layout import AdapterLimits, Layout
from headrace.backends.cuda.ops import Product, State, Step
from headrace.backends.cuda.sampling import Sampled, sample
from headrace.backends.cuda.staging import Staging
from headrace.backends.cuda.tiling import Tiling
from headrace.backends.ops import Context, Heads
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

# Logits exist for this many readouts at a time, however long a prompt is scored.
READOUT_BLOCK: Final = 256
# In a graph each token reads its keys anew, which is worth it for a draft and not for a prompt.
_LONGEST_IN_GRAPH: Final = 16


@contextmanager
def _fatal() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceLost(str(error).partition("\n")[0]) from error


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
    readings: Readings | None = None

    def wait(self) -> Readings:
        if self.readings is None:
            with _fatal():
                self.ended.synchronize()
            self.readings = Readings([], {})
            for block in self.blocks:
                block.add_to(self.readings)
            self.staging.reset()
            self.spare.append(self.staging)
        return self.readings


class CudaProgram:
    """`launch` only adds to the device's queue, whose order keeps one step's tensors safe from the next."""

    def __init__(
        self, device: Device, forward: Forward, kv: KvShape, state: State, tiling: Tiling, adapters: AdapterLimits
    ) -> None:
        self.kv = CudaKv(device, kv, state.kv)
        self._device = device
        self._run = partial(_run, forward, state, kv.heads)
        self._state = state
        self._adapters = adapters
        self._tiling = tiling
        self._scratch_page = len(state.pool[0][0]) - 1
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

    def launch(self, batch: Batch) -> PendingReadings:
        try:
            return self._launch(batch)
        except Exception:
            # A fault shows in whichever call comes next. A device that can still empty its queue has had none.
            with _fatal():
                self._device.mark().synchronize()
            raise

    def _launch(self, batch: Batch) -> PendingReadings:
        self._device.activate()
        staging = self._spare.pop() if self._spare else Staging(self._device)
        if batch.new_pages:
            places = np.array(batch.new_pages, np.int64)
            pages = staging.upload(batch.page_tables.ravel()[places])
            self._state.page_tables.view(-1).index_copy_(0, staging.upload(places), pages)
        graph = self._graph_for(batch)
        layout = Layout(batch, self._tiling, self._scratch_page, self._adapters, graph.size if graph else None)
        inputs = staging.upload(layout.packed(), graph.inputs if graph else None)
        head = graph.replay() if graph else self._run(layout, inputs)
        blocks, bias = [], head.bias.values if head.bias else None
        for start in range(0, len(batch.readouts), READOUT_BLOCK):
            block = slice(start, min(start + READOUT_BLOCK, len(batch.readouts)))
            logits = matmul(self._device.chip, head.x[block], head.weight.values, bias, torch.float32)
            read = batch.readouts[block], layout.tokens[layout.readouts[block]], layout.ends_segment[block]
            blocks.append(sample(logits, *read, self._state.drawn, self._histories, staging))
        return _Launched(self._device.mark(), blocks, staging, self._spare)

    def _graph_for(self, batch: Batch) -> _Graph | None:
        if np.diff(batch.bounds).max() > _LONGEST_IN_GRAPH:
            return None
        index = bisect_left(self._graphs, max(len(batch.tokens), len(batch.readouts)), key=lambda graph: graph.size)
        return self._graphs[index] if index < len(self._graphs) else None

    def _capture(self, size: int) -> _Graph:
        none = np.zeros(0, np.int32)
        empty = Batch(none, np.zeros(1, np.int32), none, none, np.zeros((1, 1, 1), np.int32), [])
        layout = Layout(empty, self._tiling, self._scratch_page, self._adapters, size)
        inputs = torch.from_numpy(layout.packed()).to(self._device.place)
        return _Graph(size, inputs, self._device.capture(partial(self._run, layout, inputs)))


def _run(forward: Forward, state: State, heads: Heads, layout: Layout, inputs: torch.Tensor) -> Product:
    head = forward(Context(Step(state, layout.unpack(inputs, heads))))
    if not isinstance(head, Product) or head.residual is not None:
        raise ValueError("a forward pass must end with a plain linear operation over the readout rows")
    return head


def allocate(device: Device, kv: KvShape, limits: Limits, pages: int, activations: torch.dtype) -> State:
    """With one page more than `pages`: the scratch page, which padding writes to and nothing reads."""
    dtype = torch.bfloat16 if activations == torch.bfloat16 else torch.float16
    shape, place = (pages + 1, kv.heads.kv, PAGE_TOKENS, kv.heads.size), device.place
    rows = limits.max_running_requests
    pool = torch.empty((kv.layers, 2, *shape), dtype=dtype, device=place)
    return State(
        pool,
        [(layer[0], layer[1]) for layer in pool],
        torch.zeros((rows, pages_for(limits.max_request_tokens)), dtype=torch.int32, device=place),
        torch.zeros(rows, dtype=torch.int32, device=place),
    )
