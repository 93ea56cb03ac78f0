"""Groups of torch.distributed, whose rank 0 broadcasts weights.

A process of its own is the member of each. Gloo and NCCL answer some of a peer's mistakes by aborting their process or
by hanging, and importing torch would stall every stream.
"""

import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Final

import msgspec
import numpy as np

from headrace.core.procedure import Procedure, offload
from headrace.core.weight_calls import JoinGroupReq, UpdateFromGroupReq
from headrace.runner.host import available_memory
from headrace.runner.limits import format_bytes
from headrace.updates.incoming import Bytes, Incoming, UpdateError, byte_size, in_bytes
from headrace.updates.trainer import require_torch

_MEMBER_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.updates.trainer.member")


class _Member:
    """Sends a line of JSON for each order. The answer is a line that holds an error, or an empty one and the data."""

    def __init__(self, patience: float) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(_MEMBER_COMMAND, stdin=theirs.fileno(), start_new_session=True)
        self._socket.settimeout(patience)
        self.joined = False
        self._failure = "it was destroyed"
        self.close = weakref.finalize(self, _stop, process, self._socket)

    def ask(self, order: object, size: int = 0) -> Bytes:
        """Any failure ends the membership, because the group's order of calls is lost."""
        if not self.close.alive:
            raise UpdateError(f"the group is closed, because {self._failure}; initialise it again")
        try:
            return self._exchange(order, size)
        except TimeoutError:
            raise self.fail(f"the trainer was silent for {self._socket.gettimeout():g} seconds") from None
        except (OSError, EOFError):
            raise self.fail("the connection to the trainer broke") from None

    def fail(self, cause: str) -> UpdateError:
        if self.close.alive:
            self._failure = cause
            self.close()
        return UpdateError(f"the group is closed, because {self._failure}")

    def _exchange(self, order: object, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self._socket.sendall(msgspec.json.encode(order) + b"\n")
        with self._socket.makefile("rb") as answer:
            line = answer.readline()
            if line.strip():
                raise self.fail(line.decode().strip())
            if not line or answer.readinto(data.data) < size:
                raise EOFError
        return data


def _stop(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    process.kill()
    process.wait()
    connection.close()


class Groups:
    def __init__(self, device: str, gpu: int, patience: float) -> None:
        self._backend = "nccl" if device == "cuda" else "gloo"
        self._gpu = gpu
        self._patience = patience
        self._members: dict[str, _Member] = {}

    def join(self, call: JoinGroupReq) -> Procedure:
        """A group of the same name is left, so a trainer that restarts need not clean up after itself."""
        backend = call.backend or self._backend
        if backend not in (usable := sorted({"gloo", self._backend})):
            raise UpdateError(f"backend {backend!r} does not run on this server's device; use {' or '.join(usable)}")
        if not 0 < call.rank_offset < call.world_size:
            raise UpdateError("rank_offset must be above 0, which is the trainer's rank, and below world_size")
        require_torch("a weight update group")
        member = _Member(self._patience)
        earlier, self._members[call.group_name] = self._members.get(call.group_name), member
        if earlier:
            yield from offload(earlier.close)
        order = {
            "name": call.group_name,
            "host": call.master_address,
            "port": call.master_port,
            "rank": call.rank_offset,
            "size": call.world_size,
            "backend": backend,
            "gpu": self._gpu,
        }
        yield from offload(partial(member.ask, order))
        member.joined = True
        return "The group is joined."

    def leave(self, name: str) -> Procedure:
        """This also ends a rendezvous or a broadcast that is under way."""
        member = _require(self._members.pop(name, None), name)
        yield from offload(member.close)
        return "The group is destroyed."

    def broadcasts(self, call: UpdateFromGroupReq) -> AbstractContextManager[Iterator[Incoming]]:
        """From the group that has the name now. By the call's turn, it may be that of another trainer."""
        return _broadcasts(self._members.get(call.group_name), call)

    def close(self) -> None:
        for member in self._members.values():
            member.close()


def _require(member: _Member | None, name: str) -> _Member:
    if member is None:
        raise UpdateError(f"there is no group {name!r}; initialise it first")
    return member


@contextmanager
def _broadcasts(member: _Member | None, call: UpdateFromGroupReq) -> Iterator[Iterator[Incoming]]:
    """All are received even if one is refused. The trainer then does not hang, and the group stays usable."""
    member = _require(member, call.group_name)
    if member.close.alive and not member.joined:
        raise UpdateError(f"the group {call.group_name!r} is still being joined; wait for that call's reply")
    tensors = _receive(member, call)
    try:
        yield tensors
    finally:
        deque(tensors, maxlen=0)


def _receive(member: _Member, call: UpdateFromGroupReq) -> Iterator[Incoming]:
    tensors = [(each.name, each.dtype.removeprefix("torch."), each.shape) for each in call.tensors]
    try:
        sizes = [byte_size(*tensor) for tensor in tensors]
    except UpdateError as error:
        raise member.fail(str(error)) from None
    if (largest := sum(sizes) if call.flattened else max(sizes, default=0)) > available_memory() // 2:
        raise member.fail(f"memory cannot hold a broadcast of {format_bytes(min(largest, 1 << 70))}")
    if call.flattened:
        parts = iter(np.split(member.ask(largest, largest), list(accumulate(sizes))))
    else:
        parts = (member.ask(size, size) for size in sizes)
    for tensor, data in zip(tensors, parts, strict=False):
        yield in_bytes(*tensor, data)
