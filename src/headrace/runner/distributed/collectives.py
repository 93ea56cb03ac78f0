"""The collectives, which are torch.distributed's. Only a launch with several ranks imports this module."""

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

from headrace.config.server_args import ServerArgs
from headrace.runner.device import resolve_device
from headrace.runner.distributed.connection import decode, encode
from headrace.runner.distributed.failure_monitor import FailureMonitor

T = TypeVar("T")

_FOR_EVER: Final = timedelta(days=1)  # links keep the time, and another rank may be loading for long
_COLLECTIVE_PATIENCE: Final = timedelta(minutes=30)  # a rank may be compiling kernels
_POLL_SECONDS: Final = 0.02  # a core that sleeps through a collective doubles its latency
_yield_core: Final = ctypes.CDLL(None).sched_yield  # unlike Python 3.11's own, it lets go of the GIL too


def host_store(listener: socket.socket) -> TCPStore:
    """Takes over `listener`. Left to itself, torch would listen on every address."""
    host, port, *_ = listener.getsockname()
    return TCPStore(
        host, port, is_master=True, timeout=_FOR_EVER, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join_store(host: str, port: int) -> Store:
    return TCPStore(host, port, timeout=_FOR_EVER)


class Group:
    """`host` is this rank's address as the others reach it."""

    def __init__(self, args: ServerArgs, rank: int, store: Store, host: str, fuse: FailureMonitor) -> None:
        self.rank = rank
        self._size = args.tp_size
        self._store = store
        self._fuse = fuse
        self._rounds = count()
        on_gpu = resolve_device(args) == "cuda"
        self._in_any_order = on_gpu and not args.enable_deterministic_inference
        self._poll_seconds = 0.0 if on_gpu else _POLL_SECONDS
        torch.set_num_threads(1)
        self._group = self._nccl(args.nnodes) if on_gpu else self._gloo(host)

    def sum(self, values: Any) -> None:
        """A `RankSum`. A ring adds in an order that depends on the batch's size, so each rank adds for itself."""
        own = torch.as_tensor(values)
        if self._in_any_order:
            self._wait(self._group.allreduce([own]))
            return
        parts = own.new_empty((self._size, own.numel()))
        self._wait(self._group._allgather_base(parts.view(-1), own.view(-1)))
        total, *others = parts.float()
        for part in others:
            total += part
        own.view(-1).copy_(total)

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. For the launch only."""
        name = f"exchange/{next(self._rounds)}"
        self._store.set(f"{name}/{self.rank}", encode(value))  # type: ignore[arg-type]
        return [decode(self._store.get(f"{name}/{rank}"), type(value)) for rank in range(self._size)]

    def _wait(self, work: distributed.Work) -> None:
        """With NCCL it is the device's queue that waits, so a graph can record this."""
        deadline = time.monotonic() + self._poll_seconds
        try:
            while time.monotonic() < deadline and not work.is_completed():
                _yield_core()
            work.wait()
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise self._fuse.blow_soon(f"a collective failed on rank {self.rank}: {cause}") from error

    def _gloo(self, host: str) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device(host)], _COLLECTIVE_PATIENCE, 1
        return gloo(self._store, self.rank, self._size, options)

    def _nccl(self, machines: int) -> Any:
        if machines == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _COLLECTIVE_PATIENCE
        return distributed.ProcessGroupNCCL(self._store, self.rank, self._size, options)
