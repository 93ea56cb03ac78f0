"""What rank 0 asks of every rank, itself included."""

from typing import Literal

from msgspec import Struct

from headrace.backends.ops import HostArray, LowRank
from headrace.backends.quantized import Quantized
from headrace.ranks.outline import Outline


class Order(Struct, tag=True):
    """Each is answered with a `Reply`, unless it says otherwise."""


class Run(Order):
    """Not answered."""

    outlines: list[Outline]


class DropProgram(Order):
    pass


class RestoreProgram(Order):
    pass


class ReturnMemory(Order):
    pass


class Replace(Order):
    """Like the next two, it prepares a change and keeps it under the number `change`."""

    change: int
    name: str
    values: HostArray | None = None
    quantized: Quantized | None = None


class Adapt(Order):
    change: int
    name: str  # of any part of the matrix
    slot: int
    parts: list[LowRank | None]


class Stow(Order):
    change: int


class Apply(Order):
    """Does nothing where the change was never prepared, or has been applied."""

    change: int


class Forget(Order):
    """Not answered."""

    change: int


class ReadRows(Order):
    name: str
    rows: int


class ReadPages(Order):
    group: int
    pages: list[int]
    tokens: int


class WritePages(Order):
    group: int
    pages: list[int]
    data: HostArray


AnyOrder = (
    Run | DropProgram | RestoreProgram | ReturnMemory | Replace | Adapt | Stow | Apply | Forget | ReadRows
    | ReadPages | WritePages
)  # fmt: skip


class Reply(Struct):
    values: HostArray | None = None
    failure: Literal["memory", "system", "other"] | None = None
    message: str = ""
