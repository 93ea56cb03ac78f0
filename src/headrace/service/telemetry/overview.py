"""The reply of `GET /requests`. It holds no prompt and no output, but a `rid` is whatever text its client chose."""

from typing import Literal

from msgspec import Struct

from headrace.core.list_kind import Load


class PathEntry(Struct, kw_only=True):
    """One entry of a request's timeline. The middle of a very long one is folded into one entry for each list."""

    list: str
    after: float  # the seconds from the request's arrival until it entered this list
    seconds: float  # the seconds that it spent in this list, or has spent so far if it is still there
    times: int  # the number of entries merged into this one; 1 unless it is folded


class RequestSummary(Struct, kw_only=True):
    """The fields that live and finished requests share. Each sample of a batch or of `n > 1` is one request."""

    rid: str
    dp_rank: int | None  # None on a server with one replica
    priority: int | None  # None without priority scheduling, or if neither the request nor the server set one
    age: float  # seconds from its arrival until now, or until its end
    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the cache
    output_tokens: int
    retractions: int
    path: list[PathEntry]  # oldest first; empty if it has joined no list


class LiveRequest(RequestSummary, kw_only=True):
    list: str
    seconds_in_list: float
    waits_for: str  # a phrase that completes "The request waits for ..."
    computed_tokens: int  # the prompt and output tokens whose KV has been computed
    max_new_tokens: int


class FinishedRequest(RequestSummary, kw_only=True):
    ended_at: float  # Unix time
    finish_reason: Literal["stop", "length", "abort"]
    status: int | None  # the HTTP status of a failure; None otherwise, and if someone asked for the abort
    message: str | None  # why it was aborted; None if it was not, or if the cause could quote the request
    first_token_seconds: float | None  # the time from arrival to the first token, or None if it got none
    recomputed_tokens: int  # the prompt tokens that matched the cache, but had to be computed again


class ListSummary(Struct, kw_only=True):
    name: str
    load: Load  # how the list counts towards load: running, capacity, deferred or none
    waits_for: str  # the list's general reason; a request's own may be more specific
    count: int  # the number of requests in this list, over all replicas
    requests: list[LiveRequest]  # at most `limit`, from the head of the list


class KvUsage(Struct, kw_only=True):
    """In tokens, or in states for a pool of recurrent states, over all replicas. `used + cached + free == capacity`."""

    capacity: int
    used: int  # the tokens that live requests and sessions hold
    cached: int  # kept for reuse, and evicted on demand
    free: int


class Pressure(Struct, kw_only=True):
    """Waiting requests over `max_running_requests`, as in `sglang:scheduler_queue_pressure`."""

    capacity: float
    deferred: float


class Counters(Struct, kw_only=True):
    """Totals since launch. For a rate, divide the change between two replies by the change in `uptime`."""

    received_requests: int
    finished_requests: int  # including aborted ones
    aborted_requests: int
    prefill_tokens: int  # the prompt tokens that were computed, including recomputed ones
    cached_tokens: int  # prompt tokens that were not computed
    generated_tokens: int
    retractions: int


class LatencyHistogram(Struct, kw_only=True):
    """A histogram since launch. For the mean between two replies, divide the change in `seconds` by that in `count`."""

    count: int
    seconds: float
    bounds: list[float]  # the upper end of each bucket
    buckets: list[int]  # not cumulative; one longer than `bounds`, as the last has no upper end


class Overview(Struct, kw_only=True):
    """With `?rid=`, every `requests` and `recent` hold only that request, or the samples of that batch."""

    model: str
    version: str  # the version of Headrace
    weight_version: str
    paused: bool
    asleep: bool  # whether the model's memory is released; `paused` is then true as well
    problem: str | None  # why new requests are refused, or why the lists show only their counts
    time: float  # Unix time
    uptime: float  # seconds, from a monotonic clock
    replicas: int
    max_running_requests: int  # the batch slots of all replicas
    tokens_per_second: float  # generated in the last few seconds; 0 when idle
    queue_pressure: Pressure
    kv: KvUsage
    window_kv: KvUsage | None  # the sliding window KV pool, if the model has one
    device_kv: KvUsage | None  # the device's KV buffer under HiSparse, in which case `kv` is the host pool
    states: KvUsage | None  # the pool of recurrent states, if the model has one
    counters: Counters
    first_token: LatencyHistogram
    # The gaps between tokens. A request that is not streamed adds most of its gaps only when it ends.
    inter_token: LatencyHistogram
    queue_time: LatencyHistogram  # how long finished requests waited for their first admission
    preparing: ListSummary  # not yet in any list: being tokenized, or fetching images
    lists: list[ListSummary]  # every list, including empty ones
    recent: list[FinishedRequest]  # at most `limit`, newest first
