"""Receives weight updates through torch.distributed process groups, in which the trainer is rank 0 and broadcasts.

For each of the server's tensor-parallel ranks, a child process joins the process group. The server does not join by
itself, because Gloo and NCCL abort or hang on some mistakes by a peer, and importing torch would stall every stream.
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

from headrace.config.model_args import ModelArgs
from headrace.core.control_task import ControlTask, run_in_thread
from headrace.core.weight_messages import JoinGroupReq, UpdateFromGroupReq
from headrace.features.weight_update.incoming_tensors import (
    Bytes,
    IncomingTensor,
    UpdateError,
    byte_size,
    tensor_from_bytes,
)
from headrace.features.weight_update.trainer import require_torch
from headrace.runner.host import available_memory
from headrace.runner.limits import format_bytes

_MEMBER_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.features.weight_update.trainer.member")

_RankProcess = tuple[subprocess.Popen[bytes], socket.socket]  # the process of one rank, and our socket to it


class _Member:
    """The server's membership of one process group: a child process for each of its ranks.

    `trainer/member.py` is the child's program, and describes the protocol. Each command is a line of JSON. The reply is
    a line with an error, or an empty line followed by the data.
    """

    def __init__(self, ranks: int, timeout: float) -> None:
        self._ranks = [_start(timeout) for _ in range(ranks)]
        self._timeout = timeout
        self.joined = False
        self._failure = "it was destroyed"
        self.close = weakref.finalize(self, _stop, self._ranks)

    def join(self, rendezvous: dict[str, object], rank: int, gpu: int) -> None:
        """Joins with every server rank, as trainers expect.

        Every rank receives the same whole tensors, so only the first rank passes them on to the engine.
        """
        ranks = range(len(self._ranks))
        self._request(
            [rendezvous | {"rank": rank + index, "gpu": gpu + index, "returns_data": not index} for index in ranks], 0
        )
        self.joined = True

    def receive(self, size: int) -> Bytes:
        return self._request([size] * len(self._ranks), size)

    def _request(self, commands: Sequence[object], size: int) -> Bytes:
        """Sends each rank's process its command, and returns the `size` bytes of data that the first rank replies with.

        Any failure ends the membership. All ranks must take part in the same broadcasts in the same order, and after a
        failure the server no longer knows which broadcast the trainer has reached.
        """
        if not self.close.alive:
            raise UpdateError(f"the group is closed, because {self._failure}; initialise it again")
        try:
            for (_, connection), command in zip(self._ranks, commands, strict=True):
                connection.sendall(msgspec.json.encode(command) + b"\n")
            data, *_ = [self._answer(each, 0 if index else size) for index, (_, each) in enumerate(self._ranks)]
            return data
        except TimeoutError:
            raise self.fail(f"the trainer was silent for {self._timeout:g} seconds") from None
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


def _start(timeout: float) -> _RankProcess:
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout)
    with theirs:
        return subprocess.Popen(_MEMBER_COMMAND, stdin=theirs.fileno(), start_new_session=True), ours


def _stop(ranks: list[_RankProcess]) -> None:
    for process, connection in ranks:
        process.kill()
        process.wait()
        connection.close()


class UpdateGroups:
    """Joins and leaves trainers' groups by name, and receives their broadcasts."""

    def __init__(self, args: ModelArgs, device: str, timeout: float) -> None:
        self._args = args
        self._backend = "nccl" if device == "cuda" else "gloo"
        self._timeout = timeout
        self._members: dict[str, _Member] = {}

    def join(self, call: JoinGroupReq) -> ControlTask:
        """Joins a group. An earlier group of that name is left, so a restarted trainer need not clean up."""
        backend = call.backend or self._backend
        if backend not in (usable := sorted({"gloo", self._backend})):
            raise UpdateError(f"backend {backend!r} does not run on this server's device; use {' or '.join(usable)}")
        if not 0 < call.rank_offset < call.world_size:
            raise UpdateError("rank_offset must be above 0, which is the trainer's rank, and below world_size")
        if call.rank_offset + (ranks := self._args.tp_size) > call.world_size:
            raise UpdateError(
                f"with --tp-size {ranks}, world_size must have room for {ranks} ranks from rank_offset on"
            )
        if backend == "nccl" and self._args.nnodes > 1:
            raise UpdateError("with --nnodes, only machine 0 joins, and NCCL needs a GPU for each rank; use gloo")
        require_torch("a weight update group")
        member = _Member(ranks, self._timeout)
        earlier, self._members[call.group_name] = self._members.get(call.group_name), member
        if earlier:
            yield from run_in_thread(earlier.close)
        rendezvous: dict[str, object] = {
            "name": call.group_name,
            "host": call.master_address,
            "port": call.master_port,
            "size": call.world_size,
            "backend": backend,
        }
        yield from run_in_thread(partial(member.join, rendezvous, call.rank_offset, self._args.base_gpu_id))
        return "The group is joined."

    def leave(self, name: str) -> ControlTask:
        """Leaves a group, which also ends any rendezvous or broadcast in progress."""
        member = _require(self._members.pop(name, None), name)
        yield from run_in_thread(member.close)
        return "The group is destroyed."

    def broadcasts(self, call: UpdateFromGroupReq) -> AbstractContextManager[Iterator[IncomingTensor]]:
        """Returns a context manager that receives the call's tensors when it is entered.

        The process group is looked up now, because by then another trainer may have created one with the same name.
        """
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
    """Yields an iterator over the tensors that the trainer broadcasts.

    On exit, any remaining broadcasts are received too. Otherwise the trainer would hang if the update were refused
    partway through.
    """
    member = _require(member, call.group_name)
    if member.close.alive and not member.joined:
        raise UpdateError(f"the group {call.group_name!r} is still being joined; wait for that call's reply")
    tensors = _receive(member, call)
    try:
        yield tensors
    finally:
        # This receives and discards the remaining tensors.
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
        yield tensor_from_bytes(*tensor, data)
