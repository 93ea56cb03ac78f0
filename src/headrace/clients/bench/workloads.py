"""Benchmark workloads: the number, lengths and arrival times of the requests."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Final


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int
    clients: int  # the maximum number of requests in flight
    common_prefix: int = 0  # the number of prompt tokens that all requests share
    own_prompt: int  # the number of prompt tokens after the common prefix
    output: int  # the number of tokens to generate
    rates_prompt: bool = False  # whether throughput counts prompt tokens instead of output tokens
    # Arrivals per second. With None, each client sends its next request as soon as it has an answer.
    request_rate: float | None = None
    seed: int = 0  # the seed of the arrival times

    @property
    def prompt(self) -> int:
        return self.common_prefix + self.own_prompt

    @property
    def rated_tokens(self) -> int:
        """The number of tokens that the workload's throughput counts: all prompt tokens, or all output tokens."""
        return self.requests * (self.prompt if self.rates_prompt else self.output)

    @property
    def unit(self) -> str:
        return "prompt tokens/s" if self.rates_prompt else "output tokens/s"

    def fresh_prompts(self, prefix: list[int] | None = None) -> Iterator[list[int]]:
        """Yields random prompts.

        They are unseeded, so that no server has them in its prefix cache from an earlier run.
        """
        common = prefix or random_tokens(self.common_prefix)
        return (common + random_tokens(self.own_prompt) for _ in range(self.requests))

    def arrivals(self) -> list[float]:
        """Returns each request's arrival time in seconds from the start: a Poisson process, if there is a rate."""
        sample_gap, rate = random.Random(self.seed).expovariate, self.request_rate
        return list(accumulate((sample_gap(rate) if rate else 0.0 for _ in range(self.requests - 1)), initial=0.0))

    def describe(self) -> str:
        shares = self.common_prefix and self.own_prompt
        prompt = f"{self.common_prefix:,} common + {self.own_prompt:,}" if shares else f"{self.prompt:,}"
        pace = f"{self.request_rate:g} a second, up to " if self.request_rate else ""
        return f"{self.requests:,} x ({prompt} in, {self.output:,} out), {pace}{self.clients:,} at a time"


WORKLOADS: Final = {
    "solo": Workload(requests=2, clients=1, own_prompt=16, output=192),
    "batch": Workload(requests=32, clients=16, own_prompt=64, output=96),
    "prefill": Workload(requests=2, clients=1, own_prompt=2048, output=1, rates_prompt=True),
    "agents": Workload(requests=32, clients=16, common_prefix=1024, own_prompt=32, output=48),
}


def random_tokens(count: int) -> list[int]:
    """Returns random ids that are ordinary tokens in any real vocabulary."""
    return random.choices(range(300, 20_000), k=count)
