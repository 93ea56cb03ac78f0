"""Rank 0 of a weight update group, which joins in the way that SGLang's trainers do."""

import sys
from datetime import timedelta

import numpy as np
import torch
from torch.distributed import Backend, PrefixStore, TCPStore
from torch.distributed.distributed_c10d import _new_process_group_helper

TIMEOUT = timedelta(seconds=120)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def as_torch(values):
    return torch.from_numpy(values.view(np.uint8).copy()).view(getattr(torch, values.dtype.name))


class Trainer:
    def __init__(self, size=2):
        self._size = size
        self._store = TCPStore("127.0.0.1", 0, size, is_master=True, timeout=TIMEOUT, wait_for_workers=False)
        self.port = self._store.port
        self.name = f"weights-{self.port}"

    def join(self):
        store = PrefixStore(self.name, self._store)
        self._group, _ = _new_process_group_helper(
            self._size, 0, [], Backend("gloo"), store, self.name, timeout=TIMEOUT
        )

    def broadcast(self, *arrays):
        for values in arrays:
            self._group.broadcast(as_torch(values), 0).wait()
