"""What a prefill worker and a decode worker say to each other. The usual order is the order of this file.

The decode worker numbers each transfer and notice, and never uses a number again, though a router may reuse a room.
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


class WeightsId(Struct, frozen=True, array_like=True):
    """A worker's weights, at launch and now."""

    # These cover every byte of every tensor, in the form in which it was given.
    launched: bytes
    present: bytes
    # These cover a few values of every tensor, in the form in which it is held.
    launched_sample: str
    present_sample: str


class Notice(Struct, frozen=True, tag=True):
    """From decode: requests for these rooms are being prepared, so their twins are to wait."""

    number: int
    rooms: list[int]
    replicas: int | None  # as in `Ask`


class Withdraw(Struct, frozen=True, tag=True):
    """From decode: each request of that notice has been asked for, or has ended."""

    number: int


class Ask(Struct, frozen=True, tag=True):
    """From decode: a request for this room has arrived."""

    transfer: int
    room: int
    digest: Annotated[bytes, Meta(max_length=64)]  # of the prompt and the adapter's weights
    after_prefill: bool  # make the offer only once the whole prompt is computed
    replicas: int | None  # how many it took the prefill server to have, to choose one by room; None if it was told


class Misplaced(Struct, frozen=True, tag=True):
    """From prefill: that count is wrong, so send the `Ask` or the `Notice` again."""

    transfer: int  # or the notice's number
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
    weights: WeightsId


class Cancel(Struct, frozen=True, tag=True):
    """From either: the request has ended early."""

    transfer: int
    cause: Cause


class Refuse(Struct, frozen=True, tag=True):
    """From decode, in place of an `Ask`: the request for this room was invalid."""

    room: int
    cause: Cause


PeerMessage = Notice | Withdraw | Ask | Misplaced | Offer | Pull | Handover | Cancel | Refuse
