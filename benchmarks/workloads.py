"""The four standard workloads, for any OpenAI-compatible server."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Final

from benchmarks.client import Client


@dataclass(frozen=True, kw_only=True)
class Workload:
    requests: int
    clients: int
    common_prefix: int = 0
    own_prompt: int
    output: int
    rates_prompt: bool = False  # the rate counts prompt tokens, and not output tokens

    @property
    def rated_tokens(self) -> int:
        return self.requests * (self.common_prefix + self.own_prompt if self.rates_prompt else self.output)

    def fresh_prompts(self) -> list[list[int]]:
        """Unseeded, so that no server finds them in its cache from an earlier round."""
        prefix = random_tokens(self.common_prefix)
        return [prefix + random_tokens(self.own_prompt) for _ in range(self.requests)]


WORKLOADS: Final = {
    "solo": Workload(requests=2, clients=1, own_prompt=16, output=192),
    "batch": Workload(requests=32, clients=16, own_prompt=64, output=96),
    "prefill": Workload(requests=2, clients=1, own_prompt=2048, output=1, rates_prompt=True),
    "agents": Workload(requests=32, clients=16, common_prefix=1024, own_prompt=32, output=48),
}


def random_tokens(count: int) -> list[int]:
    """Ids that are ordinary text in any real vocabulary."""
    return [random.randrange(300, 20_000) for _ in range(count)]


def measure(url: str, workload: Workload) -> float:
    """Tokens per second, from the first request's start to the last one's end."""
    client = Client(url)
    client.generate(random_tokens(8), 4)  # wakes the server's threads
    prompts = workload.fresh_prompts()
    started = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        for request in [clients.submit(client.generate, prompt, workload.output) for prompt in prompts]:
            request.result()
    return workload.rated_tokens / (time.perf_counter() - started)
