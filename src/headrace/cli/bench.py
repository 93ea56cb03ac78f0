"""The `headrace bench` command: measures servers, and compares the results."""

import os
from collections.abc import Container
from itertools import count
from pathlib import Path

from msgspec.structs import replace
from rich.console import Console

from headrace.cli.bench_arguments import read_arguments
from headrace.clients.bench import report, results
from headrace.clients.bench.client import Client
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.results import BenchResult
from headrace.clients.bench.session import run_all
from headrace.clients.remote import printable


def bench(argv: list[str]) -> None:
    arguments = read_arguments(argv)
    all_results: list[BenchResult] = []
    servers: dict[str, Client] = {}
    for name, source in map(_split_source, arguments.sources):
        taken = {*servers, *(result.name for result in all_results)}
        if "://" in source:
            client = Client(source, model=arguments.model, key=arguments.api_key, timeout=arguments.timeout)
            servers[_unique_name(name or client.endpoint.url.partition("://")[2], taken)] = client
        else:
            all_results += _load_saved(Path(source), name, taken)

    failed = 0
    try:
        for result in run_all(servers, arguments.workloads, arguments.stream):
            all_results.append(result)
            failed += result.figures.failed
    # The workloads that have finished are reported even after Ctrl-C.
    finally:
        if all_results:
            _write_reports(all_results, arguments.json, arguments.chart)
    if failed:
        raise BenchmarkError(f"{failed:,} of the requests failed.")


def _split_source(source: str) -> tuple[str, str]:
    """Splits `[NAME=]SOURCE` into its name and source. An `=` inside a URL or an existing path is no separator."""
    name, equals, rest = source.partition("=")
    if not equals or "://" in name or os.path.exists(source):  # noqa: PTH110 (`Path.exists` may raise)
        return "", source
    return printable(name), rest


def _load_saved(path: Path, label: str, taken: set[str]) -> list[BenchResult]:
    """Loads the results in a saved file, and gives each server in it a name that is not in `taken`.

    `label` is the NAME of a `NAME=FILE` argument, or empty. Without a label, a result keeps its saved name, which is
    usually the server's address. Two runs against the same address then clash, so the later one gets its file's name as
    a prefix.
    """
    saved = results.read(path)
    names = dict.fromkeys((result.name for result in saved), "")
    for name in names:
        if label:
            wanted = label if len(names) == 1 else f"{label}: {name}"
        else:
            wanted = printable(f"{path.stem}: {name}") if name in taken else name
        names[name] = _unique_name(wanted, {*taken, *names.values()})
    return [replace(result, name=names[result.name]) for result in saved]


def _unique_name(name: str, taken: Container[str]) -> str:
    if name not in taken:
        return name
    numbered = (f"{name} ({number})" for number in count(2))
    return next(candidate for candidate in numbered if candidate not in taken)


def _write_reports(all_results: list[BenchResult], json_path: Path | None, chart_path: Path | None) -> None:
    """Writes the JSON and chart files, and then prints the tables.

    The files come first, so that they are saved even if printing fails because stdout is a closed pipe.
    """
    try:
        for path, render in ((json_path, results.encode), (chart_path, report.chart)):
            if path:
                path.write_text(render(all_results), encoding="utf-8")
    except OSError as error:
        raise BenchmarkError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        console = Console()
        if not console.is_terminal:
            console.width = 160
        for part in report.tables(all_results):
            console.print(part)
