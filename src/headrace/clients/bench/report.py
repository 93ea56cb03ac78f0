"""Presents benchmark results as terminal tables and as a chart."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from headrace.clients.bench.chart import Bar, Column, render_svg
from headrace.clients.bench.formatting import format_number
from headrace.clients.bench.results import BenchResult, LatencyStats
from headrace.clients.bench.workloads import Workload
from headrace.clients.remote import printable


def tables(results: list[BenchResult]) -> Iterator[RenderableType]:
    """Yields a table for each workload, followed by the notes on its results."""
    for name, members in _by_workload(results).items():
        workload = members[0].workload
        yield Text(printable(f"{name}: {workload.describe()}"), "bold")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        table.add_column("Server", overflow="fold")
        headings = ["Done", workload.unit.capitalize().replace(" ", "\n"), "Requests\n/s"]
        for heading in (*headings, "First token, ms\np50/p90/p99", "Inter-token, ms\np50/p90/p99"):
            table.add_column(heading, justify="right", overflow="fold")
        for result in members:
            figures = result.figures
            table.add_row(
                Text(printable(result.name)),
                f"{figures.completed}/{workload.requests}",
                format_number(figures.tokens_per_second),
                format_number(figures.completed / figures.seconds),
                _percentiles(figures.first_token_ms),
                _percentiles(figures.inter_token_ms),
            )
        yield table
        for result in members:
            yield from (Text(printable(f"{result.name}: {note}"), "yellow") for note in result.figures.notes)
        yield ""


def chart(results: list[BenchResult]) -> str:
    units = sorted({result.workload.unit for result in results})
    rates = f"Throughput in {' or, with 1 out, '.join(units)} (higher is better)"
    bars = []
    for name, members in _by_workload(results).items():
        workload = members[0].workload
        column = Column(name, f"{workload.prompt:,} in, {workload.output:,} out")
        for result in members:
            figures, flagged = result.figures, bool(result.figures.notes)
            bars.append(Bar(result.name, column, figures.tokens_per_second, rates, flagged))
            for title, latency in (("First-token", figures.first_token_ms), ("Inter-token", figures.inter_token_ms)):
                if latency:
                    group = f"{title} latency, median in ms (lower is better)"
                    bars.append(Bar(result.name, column, latency.p50, group, flagged, scale=title))
    models = ", ".join(dict.fromkeys(result.model.rstrip("/").rpartition("/")[2] for result in results))
    footnote = "* Requests failed, or the work differed: see the notes in the results."
    return render_svg(models, bars, footnote if any(bar.flagged for bar in bars) else "")


def _by_workload(results: list[BenchResult]) -> dict[str, list[BenchResult]]:
    """Groups results by workload. Different workloads that share a name are kept apart, and numbered."""
    groups: dict[str, dict[Workload, list[BenchResult]]] = {}
    for result in results:
        groups.setdefault(result.workload_name, {}).setdefault(result.workload, []).append(result)
    return {
        f"{name} {number}" if len(kinds) > 1 else name: members
        for name, kinds in groups.items()
        for number, members in enumerate(kinds.values(), 1)
    }


def _percentiles(latency: LatencyStats | None) -> str:
    return "/".join(map(format_number, (latency.p50, latency.p90, latency.p99))) if latency else format_number(None)
