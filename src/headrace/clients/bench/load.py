"""The load generator: sends each of a workload's requests at its arrival time."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace.clients.bench.client import Client
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.reply import Reply
from headrace.clients.bench.workloads import Workload, random_tokens

Fields = Callable[[int], dict[str, Any]]  # extra fields for a request's body, given its index


@dataclass
class LoadRun:
    started: float
    seconds: float = 0.0  # the time from the first request's start to the last one's end
    replies: list[tuple[float, Reply]] = field(default_factory=list)  # (request start time, reply) pairs
    failures: list[str] = field(default_factory=list)


def run(
    client: Client,
    workload: Workload,
    *,
    stream: bool = False,
    fields: Fields = lambda _: {},
    prompts: Iterable[list[int]] | None = None,
    on_end: Callable[[], object] = lambda: None,
) -> LoadRun:
    """Sends the workload, with a thread for each request in flight, and returns when all requests have ended."""
    free_clients = threading.Semaphore(workload.clients)
    outcome = LoadRun(time.perf_counter())

    def request(prompt: list[int], extra: dict[str, Any], sent_at: float) -> None:
        try:
            outcome.replies.append((sent_at, client.generate(prompt, workload.output, stream=stream, **extra)))
        except BenchmarkError as error:
            outcome.failures.append(str(error))
        finally:
            on_end()
            free_clients.release()

    for index, (prompt, offset) in enumerate(
        zip(prompts or workload.fresh_prompts(), workload.arrivals(), strict=True)
    ):
        due = outcome.started + offset
        time.sleep(max(0, due - time.perf_counter()))
        free_clients.acquire()
        # With a request rate, latency is measured from the time that the request was due, so it includes any wait for a
        # free client. Otherwise an overloaded server would look faster than it is.
        sent_at = due if workload.request_rate else time.perf_counter()
        # The thread is a daemon, so that Ctrl-C does not wait for its reply.
        thread = threading.Thread(target=request, args=(prompt, fields(index), sent_at), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            raise BenchmarkError("This machine allows no more threads. Lower --concurrency.") from None
    # Taking every permit waits for the requests that are still in flight.
    for _ in range(workload.clients):
        free_clients.acquire()
    outcome.seconds = time.perf_counter() - outcome.started
    return outcome


def measure(
    url: str, workload: Workload, *, fields: Fields = lambda _: {}, prompts: Iterable[list[int]] | None = None
) -> float:
    """Returns the non-streaming throughput in tokens/s. Fails unless every reply has the requested token counts."""
    client = Client(url)
    client.generate(random_tokens(8), 4)  # wakes the server's threads
    outcome = run(client, workload, fields=fields, prompts=prompts)
    if outcome.failures:
        raise BenchmarkError(outcome.failures[0])
    for _, reply in outcome.replies:
        if (reply.prompt_tokens, reply.output_tokens) != (workload.prompt, workload.output):
            raise BenchmarkError(
                f"{url} was sent {workload.prompt} tokens and asked for {workload.output}, "
                f"but read {reply.prompt_tokens} and wrote {reply.output_tokens}"
            )
    return workload.rated_tokens / outcome.seconds
