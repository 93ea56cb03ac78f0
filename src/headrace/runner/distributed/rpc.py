"""What rank 0 asks of every rank, itself included."""

from typing import Literal

from msgspec import Struct

from headrace.backends.ops import HostArray, LoraWeights
from headrace.backends.quantized import Quantized
from headrace.runner.distributed.plan_broadcast import Outline


class RpcRequest(Struct, tag=True):
    """Each is answered with a `RpcReply`, unless it says otherwise."""


class Run(RpcRequest):
    """Not answered."""

    outlines: list[Outline]


class DropProgram(RpcRequest):
    pass


class RestoreProgram(RpcRequest):
    pass


class ReturnMemory(RpcRequest):
    pass


class Replace(RpcRequest):
    """Like the next two, it prepares a change and keeps it under the number `change`."""

    change: int
    name: str
    values: HostArray | None = None
    quantized: Quantized | None = None


class Adapt(RpcRequest):
    change: int
    name: str  # of any part of the matrix
    slot: int
    parts: list[LoraWeights | None]


class OffloadWeights(RpcRequest):
    change: int


class Apply(RpcRequest):
    """Does nothing where the change was never prepared, or has been applied."""

    change: int


class Forget(RpcRequest):
    """Not answered."""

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


AnyOrder = (
    Run | DropProgram | RestoreProgram | ReturnMemory | Replace | Adapt | OffloadWeights | Apply | Forget | ReadRows
    | ReadPages | WritePages
)  # fmt: skip


class RpcReply(Struct):
    values: HostArray | None = None
    failure: Literal["memory", "system", "other"] | None = None
    message: str = ""
