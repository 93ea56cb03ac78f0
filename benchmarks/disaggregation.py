"""Measures inter-token latency while long prompts arrive, with and without prefill/decode disaggregation.

Each disaggregated worker gets half of the cores. A mixed server gets all of them, and the same arrivals.
"""

import argparse
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Final

import numpy as np

from benchmarks.compare import model_folder
from benchmarks.entry import run_main
from benchmarks.server import headrace
from headrace.clients.bench.endpoint import BlockingClient
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import random_tokens
from headrace.clients.remote import TIMEOUT_SECONDS

STREAM_PROMPT_TOKENS: Final = 16
STREAM_OUTPUT_TOKENS: Final = 2000


@dataclass(frozen=True)
class Deployment:
    """One server, or a prefill and a decode worker. Requests are paired here, so that no gateway takes CPU time."""

    name: str
    decode: BlockingClient
    prefill: BlockingClient | None = None
    bootstrap_port: int = 0

    def token_times(self, prompt: list[int], new_tokens: int) -> Iterator[float]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": sampling}
        with ThreadPoolExecutor(1) as pool:
            if self.prefill:
                body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}
                body["bootstrap_room"] = secrets.randbits(62)
                pool.submit(_prefill, self.prefill, body)  # the decode worker reports its failure too
            with self.decode.open("/generate", body | {"stream": True}) as response:
                for line in response:
                    if b'"abort"' in line:
                        raise BenchmarkError(f"{self.name} ended a reply before it was finished: {line[-300:]!r}")
                    if line.startswith(b"data: {"):
                        yield time.perf_counter()


def _prefill(endpoint: BlockingClient, body: dict[str, Any]) -> None:
    with endpoint.open("/generate", body) as response:
        response.read()


@dataclass
class Samples:
    gaps: list[float] = field(default_factory=list)  # between a stream's tokens
    waits: list[float] = field(default_factory=list)  # for a long prompt's first token

    def row(self, streams: int) -> str:
        median, tail, worst = 1000 * np.percentile(self.gaps, [50, 99, 100])
        rate = streams / np.mean(self.gaps)
        return f"{median:.0f} | {tail:.0f} | {worst:.0f} | {rate:.0f} | {np.median(self.waits):.1f}"


def run_round(deployment: Deployment, arguments: argparse.Namespace, samples: Samples) -> None:
    done = threading.Event()
    timestamps: list[list[float]] = [[] for _ in range(arguments.streams)]

    def stream(times: list[float]) -> None:
        for at in deployment.token_times(random_tokens(STREAM_PROMPT_TOKENS), STREAM_OUTPUT_TOKENS):
            times.append(at)
            if done.is_set():
                return
        raise BenchmarkError("The streams ended before the round did. Lower --prompts or --interval.")

    def long_prompt() -> float:
        sent = time.perf_counter()
        return min(deployment.token_times(random_tokens(arguments.prompt_tokens), 2)) - sent

    with ThreadPoolExecutor(arguments.streams + arguments.prompts) as pool:
        try:
            streams = [pool.submit(stream, times) for times in timestamps]
            while not all(timestamps) and not any(each.done() for each in streams):
                time.sleep(0.05)
            started, prompts = time.perf_counter(), []
            for _ in range(arguments.prompts):
                prompts.append(pool.submit(long_prompt))
                time.sleep(arguments.interval)
            samples.waits += [each.result() for each in prompts]
        finally:
            done.set()
    for each in streams:
        each.result()
    samples.gaps += [after - before for times in timestamps for before, after in pairwise(times) if after > started]


def link_speed(split: Deployment, prompt_tokens: int) -> float:
    """Returns the KV transfer speed in GB/s. The prompt is cached after the first request, so no step competes."""
    prompt, totals = random_tokens(prompt_tokens), []
    assert split.prefill
    for _ in range(10):
        list(split.token_times(prompt, 1))
        with split.prefill.open("/metrics") as response:
            totals.append(sum(map(float, re.findall(rb"kv_transfer_speed_gb_s_sum\S* (\S+)", response.read()))))
    return float(np.median(np.diff(totals))) * 2**30 / 1e9  # the metric is in GiB/s, like SGLang's


@contextmanager
def pinned(cores: Sequence[int], model: object, *flags: object) -> Iterator[BlockingClient]:
    """Runs a server pinned to `cores`, from which it also takes its number of threads."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    with headrace(model, *flags) as server:
        os.sched_setaffinity(0, own)
        yield BlockingClient(server.url, None, TIMEOUT_SECONDS)


def deploy(stack: ExitStack, model: object, chunks: Sequence[int], flags: Sequence[str]) -> list[Deployment]:
    cores = sorted(os.sched_getaffinity(0))
    if not (half := len(cores) // 2):
        raise BenchmarkError("This needs at least two cores.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(on: Sequence[int], *own: object) -> BlockingClient:
        return stack.enter_context(pinned(on, model, *flags, *own))

    prefill = start(cores[:half], "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port)
    split = Deployment("Split", start(cores[half:], "--disaggregation-mode", "decode"), prefill, port)
    mixed = [Deployment(f"Mixed, chunks of {size}", start(cores, "--chunked-prefill-size", size)) for size in chunks]
    return [split, Deployment("Mixed", start(cores)), *mixed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to every server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=2, help="long prompts in a round")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--interval", type=float, default=6, help="seconds between long prompts")
    parser.add_argument("--chunks", type=int, nargs="*", default=[32], help="more mixed servers, by chunk size")
    parser.add_argument("--rounds", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    if min(arguments.streams, arguments.prompts, arguments.prompt_tokens, arguments.interval, arguments.rounds) <= 0:
        parser.error("--streams, --prompts, --prompt-tokens, --interval and --rounds must be positive")
    with ExitStack() as stack:
        deployments = deploy(stack, model_folder(arguments.model), arguments.chunks, flags)
        samples = {each.name: Samples() for each in deployments}
        for index in range(arguments.rounds):  # a machine's speed drifts, so they take turns
            for each in reversed(deployments) if index % 2 else deployments:
                run_round(each, arguments, samples[each.name])
        speed = link_speed(deployments[0], arguments.prompt_tokens)
    print("| | Median gap, ms | p99 gap, ms | Longest gap, ms | Streams, tokens/s | Long prompt's first token, s |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, taken in samples.items():
        print(f"| {name} | {taken.row(arguments.streams)} |")
    print(f"\nKV left an idle prefill worker at {speed:.1f} GB/s.")


if __name__ == "__main__":
    run_main(main)
