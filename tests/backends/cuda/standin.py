"""A `CudaDevice` of CPU tensors. It runs work at once, but checks that the host treats the stream as asynchronous."""

import threading
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from headrace.backends.cuda.device import GpuSpec

SMALL_GPU = GpuSpec("stand-in", num_sms=4, shared_bytes=227 << 10)


class StandIn:
    torch_device = torch.device("cpu")

    def __init__(self, spec=SMALL_GPU, memory=4 << 30):
        self.spec = spec
        self._memory = memory
        self._pinned = []
        self._main_queue = deque()  # a callback for each copy and event, run when the host waits for a later event
        self._thread = threading.local()  # As in torch, a side stream is current only on the thread that entered it.

    @property
    def _queue(self):
        return getattr(self._thread, "side_queue", self._main_queue)

    def activate(self):
        pass

    @contextmanager
    def side_stream(self):
        self._thread.side_queue = deque()
        yield
        assert not self._queue, "the next step would not wait for this work"
        del self._thread.side_queue

    def pinned(self, size):
        self._pinned.append(torch.empty(size, dtype=torch.uint8))
        return self._pinned[-1]

    def copy(self, target, source):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        sent = _bytes(source).clone()
        if self._is_pinned(source):
            target.copy_(source)
            self._queue.append(lambda: _check_unchanged(source, sent))
        else:
            assert self._is_pinned(target), "a copy through pageable memory would wait for the device"
            _bytes(target).fill_(255)
            self._queue.append(lambda: _bytes(target).copy_(sent))

    def record_event(self):
        queue = self._queue

        def reach():
            """Stands for the event in the queue."""

        def synchronize():
            while reach in queue:
                queue.popleft()()

        queue.append(reach)
        return SimpleNamespace(synchronize=synchronize)

    def capture(self, work):
        """`work` takes no arguments, so a replay can differ from the last only through the tensors that it holds."""

        def replay():
            queued = len(self._queue)
            result = work()
            assert len(self._queue) == queued, "a graph would repeat this copy from stale memory"
            return result

        return replay

    def release(self):
        pass

    def free_memory(self):
        return self._memory

    def peak_memory(self, work):
        work()
        return 0

    def _is_pinned(self, tensor):
        return any(block.data_ptr() == tensor.untyped_storage().data_ptr() for block in self._pinned)


def _bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def _check_unchanged(source, sent):
    assert torch.equal(_bytes(source), sent), "pinned memory was rewritten before the device had read it"
