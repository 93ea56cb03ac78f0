"""Groups of torch.distributed, whose rank 0 broadcasts weights.

A process of its own is the member of each. Gloo and NCCL answer some of a peer's mistakes by aborting their process or
by hanging, and importing torch would stall every stream.
"""

import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Final

import msgspec
import numpy as np

from headrace.config.server_args import ServerArgs
from headrace.core.control_task import ControlTask, offload
from headrace.core.weight_messages import JoinGroupReq, UpdateFromGroupReq
from headrace.features.weight_update.incoming_tensors import Bytes, IncomingTensor, UpdateError, byte_size, in_bytes
from headrace.features.weight_update.trainer import require_torch
from headrace.runner.host import available_memory
from headrace.runner.limits import format_bytes

_MEMBER_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.features.weight_update.trainer.member")

_Seat = tuple[subprocess.Popen[bytes], socket.socket]  # one rank of a group


class _Member:
    """Sends a line of JSON for each order. The answer is a line that holds an error, or an empty one and the data."""

    def __init__(self, seats: int, patience: float) -> None:
        self._seats = [_start(patience) for _ in range(seats)]
        self._patience = patience
        self.joined = False
        self._failure = "it was destroyed"
        self.close = weakref.finalize(self, _stop, self._seats)

    def join(self, place: dict[str, object], rank: int, gpu: int) -> None:
        """Trainers count each of the server's ranks. Every broadcast is whole, so only the first seat passes it on."""
        seats = range(len(self._seats))
        self._ask([place | {"rank": rank + seat, "gpu": gpu + seat, "passes_on": not seat} for seat in seats], 0)
        self.joined = True

    def receive(self, size: int) -> Bytes:
        return self._ask([size] * len(self._seats), size)

    def _ask(self, orders: Sequence[object], size: int) -> Bytes:
        """Any failure ends the membership, because the group's order of calls is lost."""
        if not self.close.alive:
            raise UpdateError(f"the group is closed, because {self._failure}; initialise it again")
        try:
            for (_, connection), order in zip(self._seats, orders, strict=True):
                connection.sendall(msgspec.json.encode(order) + b"\n")
            data, *_ = [self._answer(each, 0 if seat else size) for seat, (_, each) in enumerate(self._seats)]
            return data
        except TimeoutError:
            raise self.fail(f"the trainer was silent for {self._patience:g} seconds") from None
        except (OSError, EOFError):
            raise self.fail("the connection to the trainer broke") from None

    def fail(self, cause: str) -> UpdateError:
        if self.close.alive:
            self._failure = cause
            self.close()
        return UpdateError(f"the group is closed, because {self._failure}")

    def _answer(self, connection: socket.socket, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        with connection.makefile("rb") as answer:
            line = answer.readline()
            if line.strip():
                raise self.fail(line.decode().strip())
            if not line or answer.readinto(data.data) < size:
                raise EOFError
        return data


def _start(patience: float) -> _Seat:
    ours, theirs = socket.socketpair()
    ours.settimeout(patience)
    with theirs:
        return subprocess.Popen(_MEMBER_COMMAND, stdin=theirs.fileno(), start_new_session=True), ours


def _stop(seats: list[_Seat]) -> None:
    for process, connection in seats:
        process.kill()
        process.wait()
        connection.close()


class Groups:
    def __init__(self, args: ServerArgs, device: str, patience: float) -> None:
        self._args = args
        self._backend = "nccl" if device == "cuda" else "gloo"
        self._patience = patience
        self._members: dict[str, _Member] = {}

    def join(self, call: JoinGroupReq) -> ControlTask:
        """A group of the same name is left, so a trainer that restarts need not clean up after itself."""
        backend = call.backend or self._backend
        if backend not in (usable := sorted({"gloo", self._backend})):
            raise UpdateError(f"backend {backend!r} does not run on this server's device; use {' or '.join(usable)}")
        if not 0 < call.rank_offset < call.world_size:
            raise UpdateError("rank_offset must be above 0, which is the trainer's rank, and below world_size")
        if call.rank_offset + (seats := self._args.tp_size) > call.world_size:
            raise UpdateError(
                f"with --tp-size {seats}, world_size must have room for {seats} ranks from rank_offset on"
            )
        if backend == "nccl" and self._args.nnodes > 1:
            raise UpdateError("with --nnodes, only machine 0 joins, and NCCL needs a GPU for each rank; use gloo")
        require_torch("a weight update group")
        member = _Member(seats, self._patience)
        earlier, self._members[call.group_name] = self._members.get(call.group_name), member
        if earlier:
            yield from offload(earlier.close)
        place: dict[str, object] = {
            "name": call.group_name,
            "host": call.master_address,
            "port": call.master_port,
            "size": call.world_size,
            "backend": backend,
        }
        yield from offload(partial(member.join, place, call.rank_offset, self._args.base_gpu_id))
        return "The group is joined."

    def leave(self, name: str) -> ControlTask:
        """This also ends a rendezvous or a broadcast that is under way."""
        member = _require(self._members.pop(name, None), name)
        yield from offload(member.close)
        return "The group is destroyed."

    def broadcasts(self, call: UpdateFromGroupReq) -> AbstractContextManager[Iterator[IncomingTensor]]:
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
def _broadcasts(member: _Member | None, call: UpdateFromGroupReq) -> Iterator[Iterator[IncomingTensor]]:
    """All are received even if one is refused. The trainer then does not hang, and the group stays usable."""
    member = _require(member, call.group_name)
    if member.close.alive and not member.joined:
        raise UpdateError(f"the group {call.group_name!r} is still being joined; wait for that call's reply")
    tensors = _receive(member, call)
    try:
        yield tensors
    finally:
        deque(tensors, maxlen=0)


def _receive(member: _Member, call: UpdateFromGroupReq) -> Iterator[IncomingTensor]:
    tensors = [(each.name, each.dtype.removeprefix("torch."), each.shape) for each in call.tensors]
    try:
        sizes = [byte_size(*tensor) for tensor in tensors]
    except UpdateError as error:
        raise member.fail(str(error)) from None
    if (largest := sum(sizes) if call.flattened else max(sizes, default=0)) > available_memory() // 2:
        raise member.fail(f"memory cannot hold a broadcast of {format_bytes(min(largest, 1 << 70))}")
    if call.flattened:
        parts = iter(np.split(member.receive(largest), list(accumulate(sizes))))
    else:
        parts = (member.receive(size) for size in sizes)
    for tensor, data in zip(tensors, parts, strict=False):
        yield in_bytes(*tensor, data)
