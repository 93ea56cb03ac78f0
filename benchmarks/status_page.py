"""What an open status page costs: the server's CPU time for each poll, and throughput with the page open (Linux)."""

import argparse
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Final
from urllib.parse import urlsplit

from benchmarks.compare import model_folder
from benchmarks.entry import run_main
from benchmarks.server import Server, headrace
from headrace.clients.bench.client import Client
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import measure, run
from headrace.clients.bench.workloads import WORKLOADS, Workload

POLL: Final = "/requests?limit=10"  # what the page asks for
POLL_SECONDS: Final = 1
POLLS: Final = 2000
BACKGROUND: Final = Workload(requests=256, clients=256, own_prompt=16, output=400)
SETTLING_SECONDS: Final = 3
CHROMIUM_FLAGS: Final = (
    *("--headless", "--disable-gpu", "--window-size=1440,1000", "--remote-debugging-port=0", "--no-first-run"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


class Caller:
    """An HTTP client that reuses its connection, as a browser does."""

    def __init__(self, server: Server) -> None:
        self._connection = HTTPConnection(urlsplit(server.url).netloc)

    def call(self, path: str, body: str | None = None) -> bytes:
        self._connection.request("POST" if body else "GET", path, body)
        response = self._connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"{path} answered {response.status}")
        return response.read()

    def polls_so_far(self) -> float:
        lines = self.call("/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if "http_requests_total" in line and '"/requests"' in line)


def seconds_per_poll(server: Server) -> float:
    """Returns the server's CPU time per poll. Many requests are live but paused, so it does nothing else."""
    caller = Caller(server)
    background = threading.Thread(target=run, args=(Client(server.url), BACKGROUND), daemon=True)
    background.start()
    time.sleep(SETTLING_SECONDS)
    caller.call("/pause_generation", '{"mode": "in_place"}')
    time.sleep(1)
    before = server.cpu_seconds()
    size = max(len(caller.call(POLL)) for _ in range(POLLS))
    seconds = (server.cpu_seconds() - before) / POLLS
    print(
        f"A poll with {BACKGROUND.requests} live requests: {1000 * seconds:.2f} ms of the server's CPU, {size:,} bytes"
    )
    caller.call("/abort_request", '{"abort_all": true}')
    caller.call("/continue_generation", "{}")
    background.join()
    return seconds


@contextmanager
def polling(server: Server) -> Iterator[None]:
    """Polls as the page does, which is all that a server sees of a browser on another machine."""

    def poll() -> None:
        caller = Caller(server)
        while not done.wait(POLL_SECONDS):
            caller.call(POLL)

    done = threading.Event()
    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def chromium(program: str, server: Server) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Yields a context manager that resumes Chromium. It is suspended in between, so no round pays for its launch."""

    @contextmanager
    def running() -> Iterator[None]:
        os.killpg(browser.pid, signal.SIGCONT)
        polls, cpu, started = Caller(server).polls_so_far(), group_cpu_seconds(browser.pid), time.perf_counter()
        yield
        os.killpg(browser.pid, signal.SIGSTOP)
        polls, seconds = Caller(server).polls_so_far() - polls, time.perf_counter() - started
        if polls < seconds / POLL_SECONDS / 2:
            raise BenchmarkError("The page in Chromium is not polling.")
        print(f"Chromium: {polls:.0f} polls, {(group_cpu_seconds(browser.pid) - cpu) / seconds:.1%} of a core")

    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # it does not start as root without
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *CHROMIUM_FLAGS, *sandbox, f"--user-data-dir={profile}", server.url]
        browser = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            time.sleep(3 * SETTLING_SECONDS)
            os.killpg(browser.pid, signal.SIGSTOP)
            yield running
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()


def group_cpu_seconds(group: int) -> float:
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12]) if int(fields[2]) == group else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def run_rounds(server: Server, program: str, rounds: int) -> dict[str, list[float]]:
    """Returns each case's rates. The order of the cases rotates, because a machine's speed drifts."""
    with chromium(program, server) as browsing:
        cases: list[tuple[str, Callable[[], AbstractContextManager[None]]]] = [
            ("No page", nullcontext),
            ("Its polls alone", lambda: polling(server)),
            ("Chromium on the same cores", browsing),
        ]
        rates: dict[str, list[float]] = {name: [] for name, _ in cases}
        for index in range(rounds):
            first = index % len(cases)
            for name, watching in cases[first:] + cases[:first]:
                with watching():
                    rates[name].append(measure(server.url, WORKLOADS["batch"]))
                print(f"Round {index + 1}. {name}: {rates[name][-1]:.1f} tokens/s", flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chromium", default=shutil.which("chromium"))
    arguments, flags = parser.parse_known_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.chromium:
        parser.error("chromium is not on PATH. Name it with --chromium")
    with headrace(model_folder(arguments.model), *flags) as server:
        server.check_text()
        measure(server.url, WORKLOADS["batch"])  # so that there are recent requests to report
        seconds = seconds_per_poll(server)
        rates = run_rounds(server, arguments.chromium, arguments.rounds)
    print(f"\nPolls take {seconds / POLL_SECONDS:.2%} of one core.")
    print(f"\n| Median of {arguments.rounds} | `batch`, tokens/s | Cost in a round |\n|---|---:|---:|")
    for name, own in rates.items():
        costs = [1 - rate / plain for plain, rate in zip(rates["No page"], own, strict=True)]
        cost = f"{median(costs):.1%} ({min(costs):.1%} to {max(costs):.1%})" if any(costs) else ""
        print(f"| {name} | {median(own):.0f} | {cost} |")


if __name__ == "__main__":
    run_main(main)
