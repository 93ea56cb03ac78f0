"""The RPC messages that rank 0 sends to every rank, itself included.

Weights change in two phases. Each rank first prepares its part of a change under an id that rank 0 chooses, while steps
go on. `ApplyChange` then applies the change between the same two steps on every rank. `DiscardChange` frees a change's
memory, whether or not the change was applied.
"""

from typing import Literal

from msgspec import Struct

from headrace.backends.ops import HostArray, LoraWeights
from headrace.backends.quantized import Quantized
from headrace.runner.distributed.plan_broadcast import StrippedRequest


class RpcRequest(Struct, tag=True):
    """The base class of all requests. A rank answers with an `RpcReply`, unless the subclass says otherwise."""


class RunStep(RpcRequest):
    """Runs a step. Gets no reply."""

    outlines: list[StrippedRequest]


class DropCompiledModel(RpcRequest):
    """Frees the rank's compiled model, with its KV pools."""


class RestoreCompiledModel(RpcRequest):
    """Compiles the rank's model again, if it was dropped."""


class ReturnFreedMemory(RpcRequest):
    """Hands the rank's freed memory back to the OS and the GPU driver."""


class PrepareWeightUpdate(RpcRequest):
    """Prepares new values for a parameter, and keeps that change under the id `change_id`."""

    change_id: int
    name: str
    values: HostArray | None = None
    quantized: Quantized | None = None


class PrepareLoraUpdate(RpcRequest):
    """Prepares a LoRA adapter's weights for one matrix, and keeps that change under the id `change_id`."""

    change_id: int
    name: str  # the checkpoint name of any one projection in the fused matrix
    slot: int
    parts: list[LoraWeights | None]


class OffloadWeights(RpcRequest):
    """Offloads the weights at once, and keeps the change that restores them under the id `change_id`."""

    change_id: int


class ApplyChange(RpcRequest):
    """Applies a prepared change. Does nothing on a rank that never prepared it or has already applied it."""

    change_id: int


class DiscardChange(RpcRequest):
    """Discards a change. Gets no reply."""

    change_id: int


class ReadRows(RpcRequest):
    """Reads the first rows of the rank's slice of the named matrix."""

    name: str
    rows: int  # the number of rows to read


class ReadPages(RpcRequest):
    """Reads pages from the rank's KV pool for the cache group `group`."""

    group: int
    pages: list[int]
    tokens: int  # the number of tokens that the pages hold, since the last page may be partly filled


class WritePages(RpcRequest):
    """Writes the rank's KV heads of some pages to its pool for the cache group `group`."""

    group: int
    pages: list[int]
    data: HostArray


AnyRequest = (
    RunStep | DropCompiledModel | RestoreCompiledModel | ReturnFreedMemory | PrepareWeightUpdate | PrepareLoraUpdate
    | OffloadWeights | ApplyChange | DiscardChange | ReadRows | ReadPages | WritePages
)  # fmt: skip


class RpcReply(Struct):
    values: HostArray | None = None
    failure: Literal["memory", "system", "other"] | None = None
    message: str = ""
