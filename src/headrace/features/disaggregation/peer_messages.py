"""The messages between a prefill worker and a decode worker, in their usual order.

A gateway sends each request to both workers, with a number called the bootstrap room that pairs the two copies. Each
copy is the other's peer request. A gateway may reuse a room, so the decode worker gives each transfer and each notice a
number of its own, which it never reuses.

Class and field names go on the wire, as does the layout of `TokenLogprob` and `WeightSpan`. The handshake compares only
`handshake.VERSION`, so increase that version if any of these change.
"""

from typing import Annotated, Final

from msgspec import Meta, Struct

from headrace.core.messages import WeightSpan
from headrace.core.sampling import TokenLogprob

MAX_CAUSE_LENGTH: Final = 1000

Count = Annotated[int, Meta(ge=0)]


class Cause(Struct, frozen=True, array_like=True):
    """Why a request ended early: a message for the client, and an HTTP status if the reason is an error."""

    message: Annotated[str, Meta(max_length=MAX_CAUSE_LENGTH)]
    status: Annotated[int, Meta(ge=400, le=599)] | None


class WeightsId(Struct, frozen=True, array_like=True):
    """Identifies a worker's weights, at launch and now."""

    # Exact hashes of the weights at launch and now. They cover every byte of every tensor, in the dtype in which the
    # tensor was supplied.
    launched: bytes
    present: bytes
    # Sampled hashes of the weights at launch and now. They cover a few values of every tensor, in the form in which the
    # backend stores the tensor.
    launched_sample: str
    present_sample: str


class Notice(Struct, frozen=True, tag=True):
    """From decode: requests for these bootstrap rooms are being prepared, so their peers must not time out."""

    number: int
    rooms: list[int]
    replicas: int | None  # the prefill replica count that the decode worker assumed, as in `Ask`


class Withdraw(Struct, frozen=True, tag=True):
    """From decode: every request of that `Notice` has been sent as an `Ask`, or has ended."""

    number: int


class Ask(Struct, frozen=True, tag=True):
    """From decode: the request for this bootstrap room has arrived."""

    transfer: int
    room: int
    request_hash: Annotated[bytes, Meta(max_length=64)]  # a hash of the prompt and the adapter's weights
    after_prefill: bool  # whether the `Offer` must wait until the whole prompt is computed
    replicas: int | None  # the prefill replica count that decode assumed; None if the request names a rank


class WrongReplicaCount(Struct, frozen=True, tag=True):
    """From prefill: the assumed replica count is wrong, so resend the `Ask` or `Notice` with the count given here."""

    transfer: int  # the number of the transfer or notice
    replicas: Annotated[int, Meta(ge=1, le=1024)]


class Offer(Struct, frozen=True, tag=True):
    """From prefill: the peer request has arrived, so the decode worker may allocate KV pages and send a `Pull`."""

    transfer: int


class Pull(Struct, frozen=True, tag=True):
    """From decode: KV pages are allocated, so the transfer may start."""

    transfer: int


class TransferDone(Struct, frozen=True, tag=True):
    """From prefill, after the last page: the first token, and which weights computed the prompt."""

    transfer: int
    tokens: list[Count]  # the first output token, or none if the request asks for none
    logprobs: list[TokenLogprob]
    version: str  # the version of the weights that sampled the token
    cached_tokens: Count
    # Which weight version computed each range of the prompt, if that is recorded.
    prefill_spans: list[WeightSpan] | None
    weights: WeightsId


class Cancel(Struct, frozen=True, tag=True):
    """From either: the request has ended early."""

    transfer: int
    cause: Cause


class Refuse(Struct, frozen=True, tag=True):
    """From decode, in place of an `Ask`: the request for this bootstrap room was rejected."""

    room: int
    cause: Cause


PeerMessage = Notice | Withdraw | Ask | WrongReplicaCount | Offer | Pull | TransferDone | Cancel | Refuse
