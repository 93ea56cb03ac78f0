"""The RPC messages that rank 0 sends to every rank, itself included."""

from typing import Literal

from msgspec import Struct

from headrace.backends.ops import HostArray, LoraWeights
from headrace.backends.quantized import Quantized
from headrace.runner.distributed.plan_broadcast import RequestOutline


class RpcRequest(Struct, tag=True):
    """Gets an `RpcReply`, unless the subclass says otherwise."""


class RunStep(RpcRequest):
    """Runs a step. Gets no reply."""

    outlines: list[RequestOutline]


class DropProgram(RpcRequest):
    pass


class RestoreProgram(RpcRequest):
    pass


class ReturnMemory(RpcRequest):
    pass


class Replace(RpcRequest):
    """Prepares new values for a parameter, and keeps that change under the id `change`."""

    change: int
    name: str
    values: HostArray | None = None
    quantized: Quantized | None = None


class Adapt(RpcRequest):
    """Prepares a LoRA adapter's weights for one matrix, and keeps that change under the id `change`."""

    change: int
    name: str  # of any part of the matrix
    slot: int
    parts: list[LoraWeights | None]


class OffloadWeights(RpcRequest):
    """Offloads the weights at once, and keeps the change that restores them under the id `change`."""

    change: int


class Apply(RpcRequest):
    """Applies a prepared change. Does nothing on a rank that never prepared it or has already applied it."""

    change: int


class Forget(RpcRequest):
    """Discards a change. Gets no reply."""

    change: int


class ReadRows(RpcRequest):
    name: str
    rows: int


class ReadPages(RpcRequest):
    group: int
    pages: list[int]
    tokens: int


class WritePages(RpcRequest):
    group: int
    pages: list[int]
    data: HostArray


AnyRequest = (
    RunStep | DropProgram | RestoreProgram | ReturnMemory | Replace | Adapt | OffloadWeights | Apply | Forget | ReadRows
    | ReadPages | WritePages
)  # fmt: skip


class RpcReply(Struct):
    values: HostArray | None = None
    failure: Literal["memory", "system", "other"] | None = None
    message: str = ""
