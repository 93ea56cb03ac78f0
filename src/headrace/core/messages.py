"""The messages that an engine receives and sends.

The service sends a `Message`, and the engine answers with an `EngineUpdate` after every change.

The word "call" has two meanings here. An *API call* is what a client sends, and becomes one `GenerateReq` for each
sample of each of its prompts. A *control call* is a message, such as a pause or a flush, that gets exactly one
`ControlReply`. A `call` field always belongs to a control call: it is a number that the sender chooses, and that the
reply repeats.
"""

from typing import Final, Literal

from msgspec import Struct

from headrace.core.constraint import Grammar
from headrace.core.errors import MessageParts
from headrace.core.kv_events import KvEvent
from headrace.core.multimodal import MultiModalItem
from headrace.core.sampling import LogprobOptions, Sampler, StopMatch, StopRule, TokenLogprob
from headrace.core.snapshot import Snapshot
from headrace.core.timeline import TimelineEntry
from headrace.core.weight_messages import AdapterCall, WeightCall


class Bootstrap(Struct, frozen=True, gc=False):
    """Pairs a request on a prefill worker with its peer request on a decode worker."""

    host: str  # the prefill worker's host
    port: int
    room: int  # the bootstrap room, a number that both peer requests carry
    prefill_rank: int | None = None  # the prefill server's data-parallel rank, or None to derive it from `room`


class ChainLink(Struct, frozen=True, gc=False):
    """A request's position in a chain of requests that run one after another. Aborting any link ends them all.

    Each request of a chain is called a link. The service uses a chain to read a long document, with one link for each
    page group (the PDF pages or images that go into one prompt).

    The sender submits the links in order, to one engine. When the chain is over, even successfully, the sender must
    send an `AbortReq` for the id in `chain`. Only then does the engine drop its record of the chain.
    """

    chain: str  # the chain's id, which every link has among its `parents`
    index: int
    budget: int  # the maximum number of output tokens for all links together


class GenerateReq(Struct, frozen=True, gc=False):
    """One sample of one prompt. The sender has checked that it fits the context length and the KV cache."""

    serial: int  # a rising number that the sender chooses and never reuses; outputs carry it
    rid: str
    prompt: list[int]
    sampler: Sampler
    stop: StopRule
    parents: tuple[str, ...] = ()  # the ids of the batch and of the `n > 1` prompt that it came from
    logprobs: LogprobOptions | None = None
    # The number of tokens in each streamed output, or None to report only the first token and the end.
    stream_interval: int | None = None
    # Only requests in the same namespace share prefixes. It consists of the request's cache salt and extra key, and
    # then the name and identity of any LoRA adapter.
    cache_namespace: tuple[str, ...] = ()
    grammar: Grammar | None = None
    priority: int = 0  # the scheduling priority; higher goes first
    priority_label: str = ""  # the priority's label in metrics; the sender keeps the number of labels small
    # A session's name for the request's KV pages. The pages stay locked in the prefix cache under this name after the
    # request ends, in place of any pages that were pinned under the name before.
    pin: str | None = None
    withhold: bool = False  # whether its final output is held back until a `ReleaseReplyReq`
    token_types: tuple[int, ...] = ()  # the token type id of each prompt token, or empty if all are 0
    adapter: int = 0  # the slot of a LoRA adapter, or 0
    bootstrap: Bootstrap | None = None  # the link to a peer request; with None, this worker serves the whole request
    # The multimodal items, ordered by `start`. `prompt` has placeholder tokens at their positions.
    mm_items: tuple[MultiModalItem, ...] = ()
    link: ChainLink | None = None  # the request's position in a chain, if it is part of one


class SubmitReq(Struct, frozen=True, tag=True):
    """The requests of one API call, at least one. The queue accepts all of them or none."""

    requests: list[GenerateReq]


class Stopped(Struct, frozen=True, tag="stop"):
    matched: int | StopMatch  # a stop token, or where the text matched


class ReachedLength(Struct, frozen=True, tag="length"):
    length: int


class Aborted(Struct, frozen=True, tag="abort"):
    message: str
    status: int | None = None  # the HTTP status of a failure; None if someone asked for the abort
    by_constraint: bool = False  # whether the cause is that the request's grammar could not go on
    parts: MessageParts = ()  # `message` in parts, if it mentions a field of the request
    violates_schema: bool = False  # whether the output has a finished value that its schema does not allow


FinishReason = Stopped | ReachedLength | Aborted

ABORTED_ON_REQUEST: Final = Aborted("The request was aborted.")
ABANDONED: Final = Aborted("The client left, or another sample of its call failed.")
ABORTED_BY_PAUSE: Final = Aborted("Generation was paused.")
BUDGET_SPENT: Final = Aborted("The windows before it have spent the document's tokens.")
SHUTTING_DOWN: Final = Aborted("The server is shutting down.", 503)


class AbortReq(Struct, frozen=True, tag=True):
    rid: str = ""
    abort_all: bool = False
    prefix: bool = False
    reason: Aborted = ABORTED_ON_REQUEST
    # The maximum number of requests to abort in each request list. It lets the sender abort an API call with very many
    # requests a few at a time.
    limit: int | None = None

    def matches(self, rid: str, parents: tuple[str, ...] = ()) -> bool:
        """Returns whether this abort covers a request.

        `rid` is the request's own id, and `parents` are the ids of the batch and the prompt that it came from. Unless
        `prefix` is set, one of these ids must match exactly. Aborting `a` therefore ends the samples that list `a` as a
        parent, but not an unrelated request that another client has named `a_1`.
        """
        if self.abort_all:
            return True
        if not self.rid:
            return False
        if self.prefix:
            return any(name.startswith(self.rid) for name in (rid, *parents))
        return self.rid == rid or self.rid in parents


class FlushReq(Struct, frozen=True, tag=True):
    """Empty the prefix cache once the engine is idle, or fail after `timeout` seconds."""

    call: int  # the number that the `ControlReply` repeats
    timeout: float = 0.0


PauseMode = Literal["abort", "retract", "in_place"]


class PauseReq(Struct, frozen=True, tag=True):
    """Stop launching steps. The reply comes once no step is in flight. New requests queue during the pause."""

    call: int
    mode: PauseMode = "abort"


class ContinueReq(Struct, frozen=True, tag=True):
    call: int


class SetWeightVersionReq(Struct, frozen=True, tag=True):
    """Set the weight version that later steps report, without changing any weights."""

    call: int
    weight_version: str


class WatchCacheReq(Struct, frozen=True, tag=True):
    """Start or stop `EngineUpdate.kv_events`. The first events are `CacheCleared` and every cached page."""

    call: int
    watch: bool = True


class StartProfileReq(Struct, frozen=True, tag=True):
    """Profile `steps` steps, after skipping `skip`. The reply comes at the end, with a Chrome trace as `document`."""

    call: int
    skip: int = 0
    steps: int | None = None  # the number of steps, or None to go on until a `StopProfileReq`


class StopProfileReq(Struct, frozen=True, tag=True):
    call: int


class ListRequestsReq(Struct, frozen=True, tag=True):
    """List the live requests. The reply comes at once, with a `RequestListing` in MessagePack as `document`."""

    call: int
    limit: int  # how many requests to list from the head of each list
    rid: str | None = None  # a request id; if given, only requests with this id or this parent are listed


class CommitReq(Struct, frozen=True, tag=True):
    """Tell a data-parallel replica whether to go on with a control call that it has prepared.

    A change such as a weight update must happen on every replica or on none. Each replica therefore prepares the
    change, sends a `ControlReply` with `staged` set, and waits for this message. `call` is the number of that control
    call. With a `refusal`, the control call fails with that text instead of going on.
    """

    call: int
    refusal: str | None = None


class UnpinReq(Struct, frozen=True, tag=True):
    """Unlock the KV pages that were pinned under this name by `GenerateReq.pin`."""

    pin: str


class ReleaseReplyReq(Struct, frozen=True, tag=True):
    """Send a withheld final output, or `failure` in its place. Does nothing if the request was aborted first."""

    serial: int
    failure: Aborted | None = None


class RefusedReq(Struct, frozen=True, tag=True):
    """Tells a prefill or decode worker's engine that the service refused a request before submitting it.

    The request's peer on the other worker, which `bootstrap` identifies, must then end too.
    """

    bootstrap: Bootstrap
    reason: Aborted


class ExpectReq(Struct, frozen=True, tag=True):
    """The service is preparing requests with these `bootstraps`, so their peer requests must not time out.

    This applies to prefill/decode disaggregation, where each request has a peer request on the other worker. A second
    message with the same `number` and no `bootstraps` withdraws the first.
    """

    number: int
    bootstraps: list[Bootstrap] = []


# Each of these gets one `ControlReply`.
ControlCall = (
    FlushReq
    | PauseReq
    | ContinueReq
    | SetWeightVersionReq
    | WatchCacheReq
    | StartProfileReq
    | StopProfileReq
    | ListRequestsReq
    | CommitReq
    | WeightCall
    | AdapterCall
)

Message = SubmitReq | AbortReq | UnpinReq | ReleaseReplyReq | RefusedReq | ExpectReq | ControlCall


class WeightSpan(Struct, frozen=True, gc=False):
    """Output tokens `start` to `end`, half-open, came from the weights labelled `version`."""

    version: str
    start: int
    end: int


class Timings(Struct, frozen=True, gc=False):
    """The seconds that a request spent before its first admission, from then until its first token, and after that."""

    queue: float
    prefill: float
    decode: float


class DraftCounts(Struct, gc=False):
    """One request's speculative decoding counts."""

    steps: int = 0  # decode steps, with or without draft tokens
    proposed: int = 0
    accepted: int = 0


class TransferStats(Struct, gc=False):
    """The KV that a prefill worker sent for one request."""

    nbytes: int = 0
    seconds: float = 0.0


CacheTier = Literal["host", "storage"]


class RestoredPrefix(Struct, frozen=True, gc=False):
    """The part of a request's cached tokens that HiCache restored."""

    tier: CacheTier  # the slowest tier that held any of it
    tokens: int


class FinishInfo(Struct, frozen=True, gc=False):
    reason: FinishReason
    weight_spans: list[WeightSpan]
    timings: Timings
    prefill_spans: list[WeightSpan] | None = None  # the versions of the prompt's KV, if enabled and computed
    drafts: DraftCounts | None = None  # the speculative decoding counts, once the request has decoded
    transferred: TransferStats | None = None  # the KV transfer's size and duration, once a prefill worker has sent it
    timeline: list[TimelineEntry] = []
    # The prompt tokens that matched the prefix cache, but were computed again for want of a recurrent state's
    # checkpoint or of a sliding window.
    recomputed_tokens: int = 0


class RequestOutput(Struct, gc=False):
    """One request's new output. Exactly one of a request's outputs has `finish_info`, and it is the last."""

    serial: int
    tokens: list[int]  # the new tokens, including any stop token
    weight_version: str
    cached_tokens: int
    num_retractions: int
    logprobs: list[TokenLogprob] | None = None  # the logprobs of each of `tokens`
    # The logprobs of the prompt's tokens from `prompt_start + 1` on. Only the first output has them.
    prompt_logprobs: list[TokenLogprob] | None = None
    finish_info: FinishInfo | None = None
    withheld: FinishInfo | None = None  # the finish info that a `ReleaseReplyReq` will release; no more tokens follow
    embedding: bytes = b""  # an embedding model's float32 vector, in the final output
    restored: RestoredPrefix | None = None


class ControlReply(Struct, frozen=True):
    call: int
    success: bool
    message: str
    document: bytes = b""  # the call's encoded result, if it has one
    staged: bool = False  # whether the call is only prepared, and now waits for a `CommitReq`


class EngineUpdate(Struct, tag=True):
    """Sent after each change in the engine. `snapshot` already reflects the other fields."""

    snapshot: Snapshot
    accepted: list[int]  # the serials of newly queued requests; a refused request gets its final output instead
    outputs: list[RequestOutput]
    replies: list[ControlReply]
    kv_events: list[KvEvent] = []
