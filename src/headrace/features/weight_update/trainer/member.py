"""The child process that acts as one of the server's ranks in a trainer's torch.distributed process group.

Its standard input is a socket to the engine, whose end of the protocol is in `process_groups.py`. Each command from the
engine is a line of JSON. The first holds the arguments of `_Group`, and each later one is the byte count of a broadcast
to receive.

Each command gets a reply of one line. An empty line means success, and after a broadcast it is followed by the received
bytes if `returns_data` is set. Any other line is an error message, after which this process exits.
"""

import json
import os
import socket
import threading
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, Final, NoReturn

import torch
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.distributed_c10d import GroupName, _new_process_group_helper

# The engine enforces the real timeout, by killing this process.
_FOR_EVER: Final = timedelta(days=1)
# The last two bytes of a buffer are set to this value before a broadcast. Real weights do not end with these bytes,
# which would make the last float a NaN of a kind that no arithmetic produces.
_UNWRITTEN: Final = 0xFF


class _Group:
    def __init__(
        self, name: str, host: str, port: int, rank: int, size: int, backend: str, gpu: int, returns_data: bool
    ) -> None:
        """Creates a standalone process group without `init_process_group`, as RL trainers do.

        The ranks meet in rank 0's store at `host` and `port`, with `name` as the prefix of their keys. `size` is the
        world size. Every rank receives the same tensors, so the engine sets `returns_data` only for its first rank.
        """
        self._device = torch.device("cuda", gpu) if backend == "nccl" else torch.device("cpu")
        self._returns_data = returns_data
        if backend == "nccl":
            torch.cuda.set_device(self._device)
        store = PrefixStore(name, TCPStore(host, port, size, timeout=_FOR_EVER))
        self._group, _ = _new_process_group_helper(size, rank, [], backend, store, GroupName(name), timeout=_FOR_EVER)

    def receive(self, num_bytes: int) -> memoryview:
        """Receives one broadcast from rank 0. Returns its bytes, or no bytes unless `returns_data` is set."""
        data = torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        # Gloo silently accepts a message that is too short, so mark the end of the buffer to detect one.
        data[-2:] = _UNWRITTEN
        self._group.broadcast(data, 0).wait()
        if data[-2:].tolist() == [_UNWRITTEN] * 2:
            raise ValueError(f"a broadcast was shorter than the {num_bytes} bytes announced for it")
        return data.cpu().numpy().data if self._returns_data else memoryview(b"")


def main() -> NoReturn:
    engine = socket.socket(fileno=0)
    commands: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_commands, args=[engine, commands], daemon=True).start()
    try:
        group = _Group(**commands.get())
        engine.sendall(b"\n")
        while True:
            _answer(engine, group.receive(commands.get()))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        engine.sendall(f"talking to the trainer failed: {cause}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _answer(engine: socket.socket, data: memoryview) -> None:
    engine.sendall(b"\n")
    engine.sendall(data)


def _read_commands(engine: socket.socket, commands: SimpleQueue[Any]) -> NoReturn:
    """Queues the engine's commands, and exits when the engine does, even during a rendezvous or a broadcast."""
    try:
        for line in engine.makefile("rb"):
            commands.put(json.loads(line))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
