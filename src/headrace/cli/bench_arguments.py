"""Parses the command line of `headrace bench`."""

import argparse
import os
from pathlib import Path
from typing import Final

from headrace.cli.parser import Parser, in_range
from headrace.clients.bench.workloads import WORKLOADS, Workload
from headrace.clients.remote import TIMEOUT_SECONDS

KEY_VARIABLE: Final = "HEADRACE_BENCH_API_KEY"
_MAX_COUNT: Final = 1_000_000
_MAX_CLIENTS: Final = 4096


def read_arguments(argv: list[str]) -> argparse.Namespace:
    """Returns the parsed arguments, in which `workloads` maps each name to its `Workload`."""
    parser = Parser("headrace bench", description="Measures OpenAI-compatible servers, and compares results.")
    add = parser.add_argument
    add("sources", nargs="+", metavar="[NAME=]URL_OR_FILE", help="a server, or a file that --json wrote")
    add("--workloads", type=_standard_workloads, metavar="A,B", help=f"any of {', '.join(WORKLOADS)} (all)")
    add("--model", help="the model to ask for (the first that the server lists)")
    add("--api-key", metavar="KEY", default=os.environ.get(KEY_VARIABLE), help=f"for every server (${KEY_VARIABLE})")
    add("--no-stream", dest="stream", action="store_false", help="ask for whole replies, which give no token latencies")
    timeout_help = "seconds without data before a request fails (%(default)g)"
    add("--timeout", type=in_range(float, 0.01, 86_400), metavar="X", default=TIMEOUT_SECONDS, help=timeout_help)
    add("--json", type=_output_path, metavar="FILE", help="write the results")
    add("--chart", type=_output_path, metavar="FILE", help="write an SVG chart of the results")

    add = parser.add_argument_group("a workload of your own").add_argument
    positive, non_negative = in_range(int, 1, _MAX_COUNT), in_range(int, 0, _MAX_COUNT)
    custom_flags = [
        add("--rate", type=in_range(float, 0.001, 10_000), metavar="X", help="requests a second, in a Poisson process"),
        add("--requests", type=positive, metavar="N", help="how many to send (64)"),
        add(
            "--concurrency",
            type=in_range(int, 1, _MAX_CLIENTS),
            metavar="N",
            help="maximum requests in flight (16; 512 with --rate)",
        ),
        add("--prompt-tokens", type=positive, metavar="N", help="tokens in each prompt, after the common prefix (256)"),
        add("--prefix-tokens", type=non_negative, metavar="N", help="tokens of a prefix that all prompts share (0)"),
        add("--output-tokens", type=positive, metavar="N", help="tokens to generate per request (128)"),
        add("--seed", type=in_range(int, 0, 2**32 - 1), metavar="N", help="seed for the arrival times (0)"),
    ]
    arguments = parser.parse_intermixed_args(argv)
    if any(getattr(arguments, flag.dest) is not None for flag in custom_flags):
        arguments.workloads = (arguments.workloads or {}) | {"custom": _custom_workload(arguments)}
    arguments.workloads = arguments.workloads or WORKLOADS
    if arguments.json and arguments.chart and arguments.json.resolve() == arguments.chart.resolve():
        parser.error("--json and --chart name the same file")
    return arguments


def _custom_workload(arguments: argparse.Namespace) -> Workload:
    return Workload(
        requests=arguments.requests or 64,
        clients=arguments.concurrency or (512 if arguments.rate else 16),
        common_prefix=arguments.prefix_tokens or 0,
        own_prompt=arguments.prompt_tokens or 256,
        output=arguments.output_tokens or 128,
        # With only one output token the run measures prefill, so its throughput counts prompt tokens.
        rates_prompt=arguments.output_tokens == 1,
        request_rate=arguments.rate,
        seed=arguments.seed or 0,
    )


def _standard_workloads(names: str) -> dict[str, Workload]:
    try:
        return {name.strip(): WORKLOADS[name.strip()] for name in names.split(",")}
    except KeyError as unknown:
        raise argparse.ArgumentTypeError(f"{unknown} is not one of {', '.join(WORKLOADS)}") from None


def _output_path(text: str) -> Path:
    """Checks an output path before the run, so that a typo does not waste the whole run."""
    path = Path(text)
    if os.path.isdir(path) or not os.path.isdir(path.parent):  # noqa: PTH112 (`Path.is_dir` may raise)
        raise argparse.ArgumentTypeError(f"{text!r} must be a file in a folder that exists")
    return path
