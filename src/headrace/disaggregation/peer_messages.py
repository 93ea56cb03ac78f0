"""What a prefill worker and a decode worker say to each other. The usual order is the order of this file.

The decode worker numbers each transfer, and never uses a number again, though a router may reuse a room.
"""

from typing import Annotated, Final

from msgspec import Meta, Struct

from headrace.core.messages import WeightSpan
from headrace.core.sampling import TokenLogprob

MAX_CAUSE_LENGTH: Final = 1000

Count = Annotated[int, Meta(ge=0)]


class Cause(Struct, frozen=True, array_like=True):
    message: Annotated[str, Meta(max_length=MAX_CAUSE_LENGTH)]
    status: Annotated[int, Meta(ge=400, le=599)] | None


class Ask(Struct, frozen=True, tag=True):
    """From decode: a request for this room has arrived."""

    transfer: int
    room: int
    digest: bytes  # of the prompt and the adapter
    after_prefill: bool  # make the offer only once the whole prompt is computed
    replicas: int | None  # how many it took the prefill server to have, to choose one by room; None if it was told


class Misplaced(Struct, frozen=True, tag=True):
    """From prefill: that count is wrong, so ask again."""

    transfer: int
    replicas: Annotated[int, Meta(ge=1, le=1024)]


class Offer(Struct, frozen=True, tag=True):
    """From prefill: the same request is here, so memory that is set aside for it will be filled."""

    transfer: int


class Pull(Struct, frozen=True, tag=True):
    """From decode: memory is set aside."""

    transfer: int


class Handover(Struct, frozen=True, tag=True):
    """From prefill, behind the last page."""

    transfer: int
    tokens: list[Count]  # the first of the answer, or none if it asks for none
    logprobs: list[TokenLogprob]
    version: str  # of the weights that drew it
    cached_tokens: Count
    prefill_spans: list[WeightSpan] | None


class Cancel(Struct, frozen=True, tag=True):
    """From either: the request has ended early."""

    transfer: int
    cause: Cause


class Refuse(Struct, frozen=True, tag=True):
    """From decode, in place of an `Ask`: the request for this room was invalid."""

    room: int
    cause: Cause


PeerMessage = Ask | Misplaced | Offer | Pull | Handover | Cancel | Refuse
