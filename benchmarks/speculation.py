"""Compares a server with and without speculative decoding. Both must produce the same text."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final

from benchmarks.server import Server, headrace
from headrace.clients.bench.client import Client
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import run
from headrace.clients.bench.workloads import WORKLOADS, Workload

SMALL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE: Final = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

PROSE: Final = """The old mill stands where the river bends, a mile below the village. For two hundred years its wheel \
ground the grain of every farm in the valley, and the miller knew each family by their sacks. When the railway came, \
cheap flour came with it, and the wheel stoped turning. The building served as a barn, then as a school, and then it \
stood empty for a long time. Last spring a group of neighbours decided to repair it. They cleared the channel, \
replaced the rotten paddles and patched the roof with slate from the quarry. On the first of June they opened the \
gate, and the wheel began to turn again. It now makes enough electricity to light the village hall."""
CODE: Final = """def summarise(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        if order.cancelled:
            continue
        amount = order.price * order.quantity
        total += amount
        if largest is None or amount > largest:
            largest = amount
        by_customer[order.customer] = by_customer.get(order.customer, 0) + amount
    average = total / len(by_customer) if by_customer else 0
    return {"total": total, "largest": largest, "average": average}"""
# Each workload's questions, and the maximum tokens per answer.
QUESTIONS: Final = {
    "edit": (
        [
            f"Correct the spelling in this text, and change nothing else.\n\n{PROSE}",
            f"Rename the variable `amount` to `value` in this code.\n\n```python\n{CODE}\n```",
        ],
        256,
    ),
    "chat": (
        ["Why is the sky blue?", "Give me three tips for a job interview.", "Write a story about a lighthouse keeper."],
        96,
    ),
}

Work = Callable[[Client], list[str]]  # gives the answers


def work_of(name: str) -> Work:
    if name in QUESTIONS:
        questions, tokens = QUESTIONS[name]
        return lambda client: [client.chat(question, tokens).text for question in questions]
    workload = replace(WORKLOADS[name], requests=WORKLOADS[name].clients)  # a second wave would only take longer
    return partial(_load, workload, list(workload.fresh_prompts()))


def _load(workload: Workload, prompts: list[list[int]], client: Client) -> list[str]:
    outcome = run(client, workload, prompts=prompts)
    if outcome.failures:
        raise BenchmarkError(outcome.failures[0])
    return sorted(reply.text for _, reply in outcome.replies)


def timed(server: Server, work: Work) -> tuple[float, list[str]]:
    client = Client(server.url)
    with client.endpoint.open("/flush_cache"):
        started = time.perf_counter()
    answers = work(client)
    return time.perf_counter() - started, answers


def speedup(plain: Server, speculating: Server, name: str, plain_first: bool) -> float:
    """Returns the end-to-end speedup, including prefill."""
    work, order = work_of(name), (plain, speculating) if plain_first else (speculating, plain)
    outcomes = {server: timed(server, work) for server in order}
    (plain_seconds, expected), (seconds, answers) = outcomes[plain], outcomes[speculating]
    if answers != expected:
        raise BenchmarkError(f"Speculation changed an answer of {name}.")
    return plain_seconds / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.", allow_abbrev=False)
    parser.add_argument("algorithm", choices=["NGRAM", "STANDALONE", "NONE"], help="NONE shows the machine's noise")
    parser.add_argument("--model", help=f"{LARGE} for STANDALONE, and otherwise {SMALL}")
    parser.add_argument("--draft-model", default=SMALL)
    parser.add_argument("--workloads", nargs="+", choices=[*QUESTIONS, *WORKLOADS], default=[*QUESTIONS, *WORKLOADS])
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    model = args.model or (LARGE if args.algorithm == "STANDALONE" else SMALL)
    drafting = [] if args.algorithm == "NONE" else ["--speculative-algorithm", args.algorithm]
    if args.algorithm == "STANDALONE":
        drafting += ["--speculative-draft-model-path", args.draft_model]
    with headrace(model, *flags) as plain, headrace(model, *flags, *drafting) as speculating:
        for server in (plain, speculating):
            server.check_text()
        for name in args.workloads:
            ratios = [speedup(plain, speculating, name, turn % 2 == 0) for turn in range(args.rounds)]
            print(f"{name:>8} {statistics.median(ratios):5.2f}x  ({', '.join(f'{r:.2f}' for r in ratios)})", flush=True)


if __name__ == "__main__":
    main()
