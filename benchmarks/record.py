"""The saved state of `benchmarks.compare`, and its tables and chart."""

from pathlib import Path
from statistics import median

import msgspec
from msgspec import Struct

from benchmarks.ceilings import Probe
from benchmarks.engines import OURS
from headrace.clients.bench.chart import Bar, Column, render_svg
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.formatting import format_number
from headrace.clients.bench.workloads import Workload


class Turn(Struct):
    """One round of one workload, with every engine."""

    date: str
    probe: Probe
    ceiling: float | None
    rates: dict[str, float]


class Cell(Struct):
    """The measurements of one workload at one precision."""

    bits: int
    name: str
    workload: Workload
    engines: list[str]
    turns: list[Turn] = []

    def rounds(self, engine: str) -> list[float]:
        return [turn.rates[engine] for turn in self.turns if engine in turn.rates]

    def rate(self, engine: str) -> float:
        return median(self.rounds(engine))

    def better_peer(self) -> float | None:
        return max((self.rate(engine) for engine in self.engines if engine != OURS), default=None)


class Costs(Struct):
    first_token_seconds: float
    fresh_mib: float
    used_mib: float
    idle_cpu_percent: float


class Record(Struct):
    model: str
    machine: str
    cells: dict[str, Cell] = {}
    costs: dict[int, dict[str, Costs]] = {}  # by bits, then by engine

    @classmethod
    def open(cls, path: Path, model: str, machine: str) -> "Record":
        if not path.exists():
            return cls(model, machine)
        try:
            record = msgspec.json.decode(path.read_text("utf-8-sig"), type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BenchmarkError(f"{path} is not a comparison's record: {error}") from None
        if (record.model, record.machine) != (model, machine):
            raise BenchmarkError(f"{path} is of {record.model} on {record.machine}. Name another file with --json.")
        return record

    def cell(self, wanted: Cell, resume: bool) -> Cell:
        """Returns the cell to fill. Earlier rounds are kept only with `resume`, for the same workload and engines."""
        key = f"{wanted.bits}-bit {wanted.name}"
        old = self.cells.get(key)
        if not (resume and old and (old.workload, old.engines) == (wanted.workload, wanted.engines)):
            self.cells[key] = wanted
        return self.cells[key]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        partial.replace(path)


def rate_table(cells: list[Cell]) -> list[str]:
    engines = cells[0].engines
    rows = [["Bits", "Workload", *engines, "Over the better peer", "Ceiling", "Share"]]
    for cell in cells:
        ours, theirs = cell.rate(OURS), cell.better_peer()
        rates = [format_number(cell.rate(name)) + "*" * (len(cell.rounds(name)) < len(cell.turns)) for name in engines]
        ceilings = [turn.ceiling for turn in cell.turns if turn.ceiling]
        share = [format_number(median(ceilings)), f"{ours / median(ceilings):.0%}"] if ceilings else ["", ""]
        rows.append([str(cell.bits), f"`{cell.name}`", *rates, f"{ours / theirs:.2f}x" if theirs else "", *share])
    return _markdown(rows)


def method(record: Record, cells: list[Cell]) -> list[str]:
    probes = [turn.probe for cell in cells for turn in cell.turns]
    limits = {
        "GB/s read": [probe.read_gb_s for probe in probes],
        "GFLOP/s in float32": [probe.fp32_gflop_s for probe in probes],
        "GFLOP/s in bfloat16 dot products": [probe.bf16_gflop_s for probe in probes if probe.bf16_gflop_s],
    }
    spans = [f"{median(all_):.0f} {unit} ({min(all_):.0f} to {max(all_):.0f})" for unit, all_ in limits.items() if all_]
    rounds = " or ".join(map(str, sorted({len(cell.turns) for cell in cells})))
    skipped = any(len(turn.rates) < len(cell.engines) for cell in cells for turn in cell.turns)
    return [
        f"{record.model} on {record.machine}. Rounds: {rounds}, of which each figure is the median.",
        *["An asterisk marks a peer that was so far behind the other that it ran only once."] * skipped,
        f"The probe gave {', '.join(spans)}.",
        "",
        *dict.fromkeys(f"- `{cell.name}`: {cell.workload.describe()}. In {cell.workload.unit}." for cell in cells),
    ]


def cost_table(record: Record, precisions: list[int]) -> list[str]:
    rows = [["Bits", "Engine", "First token after launch, s", "MiB after one chat", "MiB at the end", "Idle CPU, %"]]
    for bits in precisions:
        for name, costs in record.costs.get(bits, {}).items():
            rows.append([str(bits), name, *map(format_number, msgspec.structs.astuple(costs))])
    return _markdown(rows)


def chart(record: Record, cells: list[Cell]) -> str:
    bars = [
        Bar(engine, Column(cell.name, cell.workload.unit), cell.rate(engine), f"{cell.bits}-bit weights")
        for cell in cells
        for engine in cell.engines
    ]
    return render_svg(f"{Path(record.model).name} on {record.machine}", bars)


def _markdown(rows: list[list[str]]) -> list[str]:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [heading, "|---:|---|" + "---:|" * (len(rows[0]) - 2), *body]
