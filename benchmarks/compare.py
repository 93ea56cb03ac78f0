"""Runs Headrace, llama-server and OpenVINO GenAI in turn at each precision, and prints medians and ratios."""

import argparse
import json
import re
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

import msgspec
from huggingface_hub import snapshot_download

from benchmarks import peer
from benchmarks.ceilings import Shape, ceiling, take_probe
from benchmarks.engines import OURS, PEERS, Setup, launchers
from benchmarks.entry import run_main
from benchmarks.record import Cell, Costs, Record, Turn, chart, cost_table, method, rate_table
from benchmarks.server import Process, Server, busy_cores
from headrace.clients.bench.workloads import WORKLOADS, Workload, random_tokens
from headrace.runner.host import usable_threads

# `long-decode` continues the prompt of `long-prefill`, which is in the prefix cache before timing starts.
LONG_WORKLOADS: Final = {
    "long-prefill": Workload(requests=1, clients=1, common_prefix=8000, own_prompt=0, output=1, rates_prompt=True),
    "long-decode": Workload(requests=1, clients=1, common_prefix=8000, own_prompt=1, output=128),
}
BEATEN: Final = 0.75  # of the better peer's rate


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [*WORKLOADS, *LONG_WORKLOADS]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--bits", nargs="+", type=int, choices=[16, 8, 4], default=[16, 8, 4])
    add("--workloads", nargs="+", choices=names, default=list(WORKLOADS))
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    add("--rounds", type=int, default=3)
    add("--shrink", type=int, default=1, metavar="N", help="divide the length of every prompt and answer by N")
    add("--skip-beaten", action="store_true", help=f"skip a peer that began under {BEATEN} of the other's rate")
    add("--load", type=Path, help='a driver for the servers: `LOAD URL NAME` prints {"NAME": tokens per second}')
    add("--json", type=Path, help="the record, saved after every turn (build/bench/MODEL.json)")
    add("--resume", action="store_true", help="keep the turns that the record has")
    add("--chart", type=Path, help="the SVG (beside the record)")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.shrink) < 1:
        parser.error("--rounds and --shrink must be at least 1")
    if arguments.load and (arguments.shrink > 1 or LONG_WORKLOADS.keys() & arguments.workloads):
        parser.error("--load knows only the standard workloads, at their full size")
    arguments.json = arguments.json or Path("build/bench") / f"{Path(arguments.model).name}.json"
    arguments.chart = arguments.chart or arguments.json.with_suffix(".svg")
    return arguments


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"], ignore_patterns="*/*"))


def machine(threads: int) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else 'a CPU'}, {threads} thread{'s' * (threads > 1)}"


def shrunk(workload: Workload, divisor: int) -> Workload:
    lengths = {name: -(-getattr(workload, name) // divisor) for name in ("common_prefix", "own_prompt", "output")}
    return replace(workload, **lengths)


def rate(engine: Process, cell: Cell, prompts: list[list[int]], driver: Path | None) -> float:
    if driver and isinstance(engine, Server):
        return float(json.loads(peer.run(sys.executable, driver, engine.url, cell.name))[cell.name])
    if cell.name == "long-decode":
        prefix = prompts[0][: cell.workload.common_prefix]
        engine.rate(replace(cell.workload, own_prompt=0, output=1), [prefix])
    return engine.rate(cell.workload, prompts)


def contenders(cell: Cell, skip_beaten: bool) -> list[str]:
    """Returns this round's engines in order. The order rotates, because a machine's speed drifts."""
    names = cell.engines
    if skip_beaten and cell.turns and (best := cell.better_peer()):
        names = [name for name in names if name == OURS or cell.rate(name) >= BEATEN * best]
    first = len(cell.turns) % len(names)
    return names[first:] + names[:first]


def run_rounds(
    engines: dict[str, Process], cells: list[Cell], setup: Setup, record: Record, arguments: argparse.Namespace
) -> None:
    for index in range(arguments.rounds):
        long_prefix = random_tokens(cells[0].workload.common_prefix)
        for cell in (cell for cell in cells if len(cell.turns) == index):
            prompts = list(cell.workload.fresh_prompts(long_prefix if cell.name in LONG_WORKLOADS else None))
            probe = take_probe(setup.threads)
            names = contenders(cell, arguments.skip_beaten)
            rates = {name: rate(engines[name], cell, prompts, arguments.load) for name in names}
            limit = ceiling(setup.shape, cell.workload, probe) if cell.bits == 16 else None
            cell.turns.append(Turn(datetime.now(UTC).isoformat(timespec="seconds"), probe, limit, rates))
            record.save(arguments.json)
            figures = ", ".join(f"{name} {taken:.1f}" for name, taken in rates.items())
            print(f"{cell.bits} bits, round {index + 1}, {cell.name}: {figures}", flush=True)


def compare(cells: list[Cell], setup: Setup, record: Record, arguments: argparse.Namespace) -> dict[str, Costs]:
    with ExitStack() as stack:
        engines = {name: stack.enter_context(start(setup)) for name, start in launchers(arguments.peers).items()}
        for name, engine in engines.items():
            print(f"{name} at {setup.bits} bits says: {engine.check_text()!r}", flush=True)
        fresh = {name: engine.resident_mib() for name, engine in engines.items()}
        run_rounds(engines, cells, setup, record, arguments)
        costs = {
            name: Costs(engine.first_token_seconds, fresh[name], engine.resident_mib(), engine.idle_cpu_percent())
            for name, engine in engines.items()
        }
        for engine in engines.values():
            engine.check_text()
    return costs


def main() -> None:
    arguments = parse_arguments()
    threads, _ = usable_threads()  # what Headrace takes by default
    folder = model_folder(arguments.model)  # fetched first, so that no download counts as launch time
    shape = msgspec.json.decode((folder / "config.json").read_text("utf-8-sig"), type=Shape)
    record = Record.open(arguments.json, arguments.model, machine(threads))
    if (busy := busy_cores()) > 0.3:
        print(f"Warning: other programs keep {busy:.1f} cores busy, so these figures will mislead.", flush=True)
    names, shown = list(launchers(arguments.peers)), []
    for bits in dict.fromkeys(arguments.bits):
        # The long workloads get a launch of their own, because llama-server reserves the longest context in every slot.
        for family in (WORKLOADS, LONG_WORKLOADS):
            chosen = {
                name: shrunk(workload, arguments.shrink)
                for name, workload in family.items()
                if name in arguments.workloads
            }
            cells = [record.cell(Cell(bits, name, work, names), arguments.resume) for name, work in chosen.items()]
            shown += cells
            if any(len(cell.turns) < arguments.rounds for cell in cells):
                costs = compare(cells, Setup(folder, shape, bits, threads, list(chosen.values())), record, arguments)
                if family is WORKLOADS:
                    record.costs[bits] = costs
                    record.save(arguments.json)
    print("", *rate_table(shown), "", *method(record, shown), "", *cost_table(record, arguments.bits), sep="\n")
    arguments.chart.write_text(chart(record, shown), encoding="utf-8")
    print(f"\nWrote {arguments.json} and {arguments.chart}")


if __name__ == "__main__":
    run_main(main, "Interrupted. Add --resume to go on from the last turn.")
