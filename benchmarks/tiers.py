"""Compares a long prompt's time to first token when HiCache restores it after a restart, and when it is prefilled."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, Final, NamedTuple

import msgspec

from benchmarks.compare import model_folder
from benchmarks.entry import run_main
from benchmarks.server import headrace
from headrace.clients.bench.endpoint import BlockingClient
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.workloads import random_tokens
from headrace.clients.remote import TIMEOUT_SECONDS

OUTPUT_TOKENS: Final = 32


class Run(NamedTuple):
    first_token_seconds: float
    answer: Any  # every token, with its logprob
    cached_tokens: int


def run(model: Path, prompt: list[int], flags: list[str]) -> Run:
    """Sends the prompt to a new server, which is then killed."""
    sampling = {"temperature": 0, "max_new_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "stream": True}
    with headrace(model, *flags) as server:
        started = time.perf_counter()
        with BlockingClient(server.url, None, TIMEOUT_SECONDS).open("/generate", body) as response:
            frames = [(time.perf_counter(), line[5:]) for line in response if line.startswith(b"data: {")]
        server.check_text()
    meta = msgspec.json.decode(frames[-1][1])["meta_info"]
    return Run(frames[0][0] - started, meta["output_token_logprobs"], meta["cached_tokens"])


def drop_from_page_cache(folder: Path) -> None:
    """Evicts the folder's files from the OS page cache, so that the next read comes from the disk."""

    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_round(model: Path, tokens: int, flags: list[str]) -> dict[str, Run]:
    prompt = random_tokens(tokens)
    with tempfile.TemporaryDirectory() as folder:
        hicache_flags = [*flags, "--enable-hierarchical-cache", "--hicache-storage-dir", folder]
        runs = {"Computed": run(model, prompt, flags), "Computed and saved": run(model, prompt, hicache_flags)}
        runs["Restored, files in the page cache"] = run(model, prompt, hicache_flags)
        drop_from_page_cache(Path(folder))
        runs["Restored, files dropped from it"] = run(model, prompt, hicache_flags)
    if any(each.answer != runs["Computed"].answer for each in runs.values()):
        raise BenchmarkError("The answers differ. On a GPU, add --enable-deterministic-inference.")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    if min(arguments.rounds, arguments.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")
    model = model_folder(arguments.model)
    rounds = [run_round(model, arguments.tokens, flags) for _ in range(arguments.rounds)]
    print(f"| Median of {len(rounds)} | Cached tokens | First token, s | Times sooner |\n|---|---:|---:|---:|")
    for case, first in rounds[0].items():
        seconds = median(runs[case].first_token_seconds for runs in rounds)
        gain = median(runs["Computed"].first_token_seconds / runs[case].first_token_seconds for runs in rounds)
        print(f"| {case} | {first.cached_tokens:,} | {seconds:.2f} | {gain:.2f} |")
    print(f"\nAll {OUTPUT_TOKENS} tokens and their logprobs were identical in every case.")


if __name__ == "__main__":
    run_main(main)
