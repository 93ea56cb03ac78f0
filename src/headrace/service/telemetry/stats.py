"""The front end's request counters and histograms. Only the event loop uses them, so there are no locks."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from headrace.core.messages import Aborted, FinishInfo
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample

_FIRST_TOKEN_SECONDS: Final = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 0.6, 0.8),
    *(1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400),
)
_REQUEST_SECONDS: Final = (*_FIRST_TOKEN_SECONDS[7:], 600, 1200, 1800, 2400)
_TOKEN_SECONDS: Final = (
    *(0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08),
    *(0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8),
)
_TRANSFER_MILLISECONDS: Final = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)
_TRANSFER_GIB_PER_SECOND: Final = (0.1, 0.5, 1, 5, 10, 25, 50, 100, 200, 400)
_TOKENS: Final = tuple(2**power for power in range(4, 21))

Labels = tuple[str, ...]


class Histogram:
    """Unlike the Prometheus client's histogram, this one records a run of equal observations in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts: defaultdict[Labels, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self.sums: defaultdict[Labels, float] = defaultdict(float)

    def observe(self, value: float, labels: Labels = (), times: int = 1) -> None:
        self.counts[labels][bisect_left(self.bounds, value)] += times
        self.sums[labels] += value * times


class RequestStats:
    """The counters and histograms of requests. Each sample counts as a request, even if its client has left.

    Each series is keyed by a tuple of label values. Under priority scheduling, the priority is the first label of every
    series but the HTTP counters.
    """

    def __init__(self, priority_labels: Sequence[str]) -> None:
        # The counters start at 0 instead of appearing with the first request, which Prometheus's `rate` would then
        # miss.
        priority = tuple(priority_labels[:1])
        zero_by_streaming: dict[Labels, int] = {(*priority, "false"): 0, (*priority, "true"): 0}
        self.requests = Counter(zero_by_streaming)
        self.prompt_tokens = Counter(zero_by_streaming)
        self.generation_tokens = Counter(zero_by_streaming)
        self.cached_tokens: Counter[Labels] = Counter({(*priority, "device"): 0})
        self.recomputed_tokens = Counter({priority: 0})
        self.aborted_requests = Counter({priority: 0})
        self.grammar_requests = Counter({priority: 0})
        self.verify_steps = Counter({priority: 0})
        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.request_seconds = Histogram(_REQUEST_SECONDS)
        self.seconds_per_token = Histogram(_TOKEN_SECONDS)
        self.inter_token_seconds = Histogram(_TOKEN_SECONDS)
        # These three are also labelled by replica, if there are several.
        self.queue_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.transfer_milliseconds = Histogram(_TRANSFER_MILLISECONDS)
        self.transfer_speeds = Histogram(_TRANSFER_GIB_PER_SECOND)
        self.prompt_lengths = Histogram(_TOKENS)
        self.generation_lengths = Histogram(_TOKENS)
        self.http_requests: Counter[Labels] = Counter()  # The labels are the endpoint and the method.
        self.http_responses: Counter[Labels] = Counter()  # The labels are the endpoint, the method and the status.

    def count_tokens(self, generation: Generation, sample: Sample, tokens: int, now: float) -> None:
        """Records the latency of `tokens` new tokens. Call this before the tokens are added to `sample`."""
        if sample.completion_tokens:
            self.inter_token_seconds.observe((now - sample.last_token_at) / tokens, _priority(generation), tokens)
        else:
            self.first_token_seconds.observe(now - generation.arrived_at, _priority_and_streaming(generation))

    def count_finished(self, generation: Generation, sample: Sample, finish_info: FinishInfo) -> None:
        priority, with_streaming = _priority(generation), _priority_and_streaming(generation)
        aborted = isinstance(finish_info.reason, Aborted)
        self.requests[with_streaming] += 1
        self.aborted_requests[priority] += aborted
        self.grammar_requests[priority] += sample.sampling.grammar is not None
        self.verify_steps[priority] += finish_info.drafts.steps if finish_info.drafts else 0
        if aborted and not (finish_info.timings.prefill or sample.completion_tokens):
            return  # The request never ran. Counting its latency would make shedding load look like fast service.
        self.prompt_tokens[with_streaming] += len(sample.prompt_ids)
        self.generation_tokens[with_streaming] += sample.completion_tokens
        self.cached_tokens.update({(*priority, tier): tokens for tier, tokens in sample.cached_by_tier.items()})
        self.recomputed_tokens[priority] += finish_info.recomputed_tokens
        self.request_seconds.observe(sample.last_output_at - generation.arrived_at, with_streaming)
        with_replica = priority if sample.dp_rank is None else (*priority, str(sample.dp_rank))
        self.queue_seconds.observe(finish_info.timings.queue, with_replica)
        if (sent := finish_info.transferred) and sent.seconds:
            self.transfer_milliseconds.observe(1000 * sent.seconds, with_replica)
            self.transfer_speeds.observe(sent.nbytes / sent.seconds / 2**30, with_replica)
        self.prompt_lengths.observe(len(sample.prompt_ids), priority)
        self.generation_lengths.observe(sample.completion_tokens, priority)
        if sample.completion_tokens > 1:
            decoding = sample.last_token_at - sample.first_token_at
            self.seconds_per_token.observe(decoding / (sample.completion_tokens - 1), with_streaming)


def _priority(generation: Generation) -> Labels:
    return (generation.priority.label,) if generation.priority.label else ()


def _priority_and_streaming(generation: Generation) -> Labels:
    return (*_priority(generation), "true" if generation.stream else "false")
