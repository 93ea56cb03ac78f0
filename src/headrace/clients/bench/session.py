"""Runs each workload on each server, with a progress bar."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from headrace.clients.bench import load
from headrace.clients.bench.client import Client
from headrace.clients.bench.results import BenchResult, summarize
from headrace.clients.bench.workloads import Workload
from headrace.clients.remote import printable


def run_all(servers: dict[str, Client], workloads: dict[str, Workload], stream: bool) -> Iterator[BenchResult]:
    """Yields the result of each workload on each server.

    Every server runs a workload before the next workload starts. A machine's speed drifts over time, so the runs that
    will be compared should be close together.
    """
    for client in servers.values():
        client.detect_extensions(stream)
    for workload_name, workload in workloads.items():
        for name, client in servers.items():
            yield BenchResult(
                name=name,
                url=client.endpoint.url,
                model=client.model,
                date=datetime.now(UTC).isoformat(timespec="seconds"),
                streamed=stream,
                workload_name=workload_name,
                workload=workload,
                figures=summarize(
                    _run(f"{name}: {workload_name}", client, workload, stream), workload, client.extensions.notes()
                ),
            )


def _run(label: str, client: Client, workload: Workload, stream: bool) -> load.LoadRun:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # The bar is redrawn rarely, because the server may be running on the same cores.
    bar = Progress(*columns, console=console, refresh_per_second=2, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task(printable(label), total=workload.requests)
        return load.run(client, workload, stream=stream, on_end=lambda: bar.advance(task))
