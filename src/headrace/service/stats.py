"""What the front end counts about requests. Only the event loop touches it, so nothing is locked."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from headrace.core.messages import Aborted, Ending
from headrace.service.generation import Choice, Generation

_FIRST_TOKEN_SECONDS: Final = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 0.6, 0.8),
    *(1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400),
)
_REQUEST_SECONDS: Final = (*_FIRST_TOKEN_SECONDS[7:], 600, 1200, 1800, 2400)
_TOKEN_SECONDS: Final = (
    *(0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08),
    *(0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8),
)
_TOKENS: Final = tuple(2**power for power in range(4, 21))

Labels = tuple[str, ...]


class Histogram:
    """Unlike the Prometheus client's, it takes a run of equal observations in one call."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts: defaultdict[Labels, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self.sums: defaultdict[Labels, float] = defaultdict(float)

    def observe(self, value: float, labels: Labels = (), times: int = 1) -> None:
        self.counts[labels][bisect_left(self.bounds, value)] += times
        self.sums[labels] += value * times


class RequestStats:
    """Each sample counts as a request, whether or not its client stayed to read it."""

    def __init__(self) -> None:
        self.requests = _counter_by_streaming()
        self.prompt_tokens = _counter_by_streaming()
        self.generation_tokens = _counter_by_streaming()
        self.cached_tokens = 0
        self.aborted_requests = 0
        self.first_token_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.request_seconds = Histogram(_REQUEST_SECONDS)
        self.seconds_per_token = Histogram(_TOKEN_SECONDS)
        self.inter_token_seconds = Histogram(_TOKEN_SECONDS)
        self.queue_seconds = Histogram(_FIRST_TOKEN_SECONDS)
        self.prompt_lengths = Histogram(_TOKENS)
        self.generation_lengths = Histogram(_TOKENS)
        self.http_requests: Counter[Labels] = Counter()  # by endpoint and method
        self.http_responses: Counter[Labels] = Counter()  # and by status

    def count_tokens(self, generation: Generation, choice: Choice, tokens: int, now: float) -> None:
        """Call it before `choice` takes the tokens."""
        if choice.completion_tokens:
            self.inter_token_seconds.observe((now - choice.last_output_at) / tokens, times=tokens)
        else:
            self.first_token_seconds.observe(now - generation.arrived_at, _streaming(generation.stream))

    def count_ending(self, generation: Generation, choice: Choice, ending: Ending) -> None:
        labels = _streaming(generation.stream)
        self.requests[labels] += 1
        self.prompt_tokens[labels] += len(choice.prompt_ids)
        self.generation_tokens[labels] += choice.completion_tokens
        self.cached_tokens += choice.cached_tokens
        self.aborted_requests += isinstance(ending.reason, Aborted)
        self.request_seconds.observe(choice.last_output_at - generation.arrived_at, labels)
        self.queue_seconds.observe(ending.timings.queue)
        self.prompt_lengths.observe(len(choice.prompt_ids))
        self.generation_lengths.observe(choice.completion_tokens)
        if choice.completion_tokens > 1:
            decoding = choice.last_output_at - choice.first_token_at
            self.seconds_per_token.observe(decoding / (choice.completion_tokens - 1), labels)


def _streaming(stream: bool) -> Labels:
    return ("true",) if stream else ("false",)


def _counter_by_streaming() -> Counter[Labels]:
    """Both series exist from the start, so that a rate sees the first request."""
    return Counter({_streaming(False): 0, _streaming(True): 0})
