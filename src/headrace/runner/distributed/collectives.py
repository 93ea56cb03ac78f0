"""Collectives over torch.distributed. Only a launch with several ranks imports this module."""

import ctypes
import os
import socket
import time
from datetime import timedelta
from itertools import count
from typing import Any, Final, TypeVar

import torch
import torch.distributed as distributed
from torch._C._distributed_c10d import Store, TCPStore

from headrace.config.model_args import ModelArgs
from headrace.runner.device import resolve_device
from headrace.runner.distributed.connection import decode, encode
from headrace.runner.distributed.failure_monitor import FailureMonitor

T = TypeVar("T")

# The timeout of torch's key-value store, through which the ranks exchange data at launch. It is very long, because
# another rank may take long to load. `RankConnection` detects a lost rank instead.
_STORE_TIMEOUT: Final = timedelta(days=1)
# A collective may wait long, because another rank may be compiling kernels.
_COLLECTIVE_TIMEOUT: Final = timedelta(minutes=30)
# A CPU rank polls a collective for this long before it blocks, because blocking doubles a collective's latency.
_POLL_SECONDS: Final = 0.02
# Unlike Python 3.11's os.sched_yield, this call releases the GIL.
_yield_core: Final = ctypes.CDLL(None).sched_yield


def host_store(listener: socket.socket) -> TCPStore:
    """Starts the store on `listener`, and takes ownership of it. By default torch would listen on every address."""
    host, port, *_ = listener.getsockname()
    return TCPStore(
        host, port, is_master=True, timeout=_STORE_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(host: str, port: int) -> Store:
    return TCPStore(host, port, timeout=_STORE_TIMEOUT)


class RankGroup:
    """The ranks' process group: NCCL on GPUs, Gloo on CPUs. `host` is this rank's address as the others reach it."""

    def __init__(self, args: ModelArgs, rank: int, store: Store, host: str, monitor: FailureMonitor) -> None:
        self.rank = rank
        self._size = args.tp_size
        self._store = store
        self._monitor = monitor
        self._rounds = count()
        on_gpu = resolve_device(args) == "cuda"
        self._uses_native_all_reduce = on_gpu and not args.enable_deterministic_inference
        self._poll_seconds = 0.0 if on_gpu else _POLL_SECONDS
        torch.set_num_threads(1)
        self._group = self._nccl(args.nnodes) if on_gpu else self._gloo(host)

    def all_reduce(self, values: Any) -> None:
        """Sums `values` over the ranks, in place.

        A ring all-reduce adds in an order that depends on the batch size. Where results must be batch-invariant, each
        rank therefore gathers all the parts and adds them in rank order.
        """
        local = torch.as_tensor(values)
        if self._uses_native_all_reduce:
            self._wait(self._group.allreduce([local]))
            return
        parts = local.new_empty((self._size, local.numel()))  # [ranks, elements]
        self._wait(self._group._allgather_base(parts.view(-1), local.view(-1)))
        total, *others = parts.float()
        for part in others:
            total += part
        local.view(-1).copy_(total)

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order. It goes through the store, so use it only at launch."""
        name = f"exchange/{next(self._rounds)}"
        self._store.set(f"{name}/{self.rank}", encode(value))  # type: ignore[arg-type]
        return [decode(self._store.get(f"{name}/{rank}"), type(value)) for rank in range(self._size)]

    def _wait(self, work: distributed.Work) -> None:
        """Waits for a collective. With NCCL only the CUDA stream waits, so a CUDA graph can capture this."""
        deadline = time.monotonic() + self._poll_seconds
        try:
            while time.monotonic() < deadline and not work.is_completed():
                _yield_core()
            work.wait()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise self._monitor.fail_after_grace(f"a collective failed on rank {self.rank}: {cause}") from error

    def _gloo(self, host: str) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device(host)], _COLLECTIVE_TIMEOUT, 1
        return gloo(self._store, self.rank, self._size, options)

    def _nccl(self, num_nodes: int) -> Any:
        if num_nodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _COLLECTIVE_TIMEOUT
        return distributed.ProcessGroupNCCL(self._store, self.rank, self._size, options)
