"""Runs Headrace and llama-server in turn on the standard workloads, and prints medians and ratios."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from benchmarks import peer
from benchmarks.server import Server, busy_cores, launch
from headrace.bench.errors import BenchmarkError
from headrace.bench.load import measure
from headrace.bench.workloads import WORKLOADS
from headrace.runner.host import usable_threads

Rates = dict[str, dict[str, list[float]]]  # by workload, then by server; one for each round


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", type=Path, help="a build made for this machine")
    parser.add_argument("--gguf", type=Path, help="the same model at F16")
    parser.add_argument("--load", type=Path, help='a driver: `LOAD URL NAME` prints {"NAME": tokens per second}')
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns="*/*"))


def rate(server: Server, workload: str, driver: Path | None) -> float:
    if driver is None:
        return measure(server.url, WORKLOADS[workload])
    output = subprocess.run([sys.executable, driver, server.url, workload], stdout=subprocess.PIPE, check=True).stdout
    return float(json.loads(output)[workload])


def run_rounds(servers: list[Server], arguments: argparse.Namespace) -> Rates:
    """A machine's speed drifts, so the two take turns at each workload, and swap who goes first."""
    rates: Rates = {workload: {server.name: [] for server in servers} for workload in arguments.workloads}
    for index in range(arguments.rounds):
        for workload, by_server in rates.items():
            for server in servers[::-1] if index % 2 else servers:
                by_server[server.name].append(rate(server, workload, arguments.load))
            figures = ", ".join(f"{name} {taken[-1]:.1f}" for name, taken in by_server.items())
            print(f"Round {index + 1}, {workload}: {figures} tokens/s", flush=True)
    return rates


def rate_rows(rates: Rates) -> list[str]:
    rows = []
    for workload, by_server in rates.items():
        ours, theirs = map(median, by_server.values())
        rows.append(f"| `{workload}`, tokens/s | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x |")
    return rows


def cost_row(label: str, figures: list[float], digits: int) -> str:
    return f"| {label} | {' | '.join(f'{figure:.{digits}f}' for figure in figures)} | |"


def compare(servers: list[Server], arguments: argparse.Namespace) -> list[str]:
    for server in servers:
        print(f"{server.name} says: {server.check_text()!r}", flush=True)
    fresh_memory = [server.resident_mib() for server in servers]
    rates = run_rounds(servers, arguments)
    for server in servers:
        server.check_text()
    return [
        f"| Median of {arguments.rounds} | {' | '.join(server.name for server in servers)} | Ratio |",
        "|---|---:|---:|---:|",
        *rate_rows(rates),
        cost_row("First token after launch, s", [server.first_token_seconds for server in servers], 2),
        cost_row("Resident after one chat, MiB", fresh_memory, 0),
        cost_row("Resident after all rounds, MiB", [server.resident_mib() for server in servers], 0),
        cost_row("Idle CPU, % of a core", [server.idle_cpu_percent() for server in servers], 1),
    ]


def main() -> None:
    arguments = parse_arguments()
    threads, _ = usable_threads()  # what Headrace takes by default
    folder = model_folder(arguments.model)  # fetched first, so that no download counts as launch time
    binary = arguments.llama_server or peer.built("llama-server")
    gguf = arguments.gguf or peer.converted_model(folder)
    print(f"{arguments.model}, {threads} threads", flush=True)
    if (busy := busy_cores()) > 0.3:
        print(f"Warning: other programs keep {busy:.1f} cores busy, so these figures will mislead.", flush=True)
    with (
        launch("Headrace", [sys.executable, "-m", "headrace", "serve", "--model-path", arguments.model]) as ours,
        launch("llama-server", [str(binary), "-m", str(gguf), "-t", str(threads), "-np", "16", "-c", "36864"]) as other,
    ):
        print("", *compare([ours, other], arguments), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
