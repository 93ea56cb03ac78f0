"""Runs a server for the length of a benchmark, and reads its costs from Linux's /proc."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from headrace.clients.bench.client import Client
from headrace.clients.bench.endpoint import BlockingClient
from headrace.clients.bench.errors import BenchmarkError
from headrace.clients.bench.load import measure
from headrace.clients.bench.workloads import Workload, random_tokens
from headrace.clients.remote import TIMEOUT_SECONDS

LAUNCH_LIMIT_SECONDS: Final = 600
IDLE_SECONDS: Final = 1


@dataclass(frozen=True)
class Process(ABC):
    """A running engine."""

    name: str
    pid: int
    first_token_seconds: float  # after launch

    @abstractmethod
    def ask(self, question: str) -> str: ...

    @abstractmethod
    def rate(self, workload: Workload, prompts: list[list[int]]) -> float: ...

    def check_text(self) -> str:
        answer = self.ask("What is the capital of France?")
        if "Paris" not in answer:
            raise BenchmarkError(f"{self.name} does not produce sane text. For France's capital it gave {answer!r}")
        return answer

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def idle_cpu_percent(self) -> float:
        """Returns the idle process's CPU use, as a percentage of one core."""
        before = self.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return 100 * (self.cpu_seconds() - before) / IDLE_SECONDS

    def cpu_seconds(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Server(Process):
    url: str

    def ask(self, question: str) -> str:
        return Client(self.url).chat(question).text

    def rate(self, workload: Workload, prompts: list[list[int]]) -> float:
        return measure(self.url, workload, prompts=prompts)


@contextmanager
def launch(name: str, command: list[str]) -> Iterator[Server]:
    """Starts `command` on a free port, and waits for its first token if it can give one alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not (_is_healthy if {"--disaggregation-mode", "--is-embedding"} & set(command) else _gives_token)(
                url
            ):
                if process.poll() is not None or time.perf_counter() - started > LAUNCH_LIMIT_SECONDS:
                    raise BenchmarkError(f"{name} did not start:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
                time.sleep(0.02)
            yield Server(name, process.pid, time.perf_counter() - started, url)
        finally:
            process.kill()
            process.wait()


def headrace(model: object, *flags: object) -> AbstractContextManager[Server]:
    return launch("Headrace", [sys.executable, "-m", "headrace", "serve", "--model-path", *map(str, (model, *flags))])


def _gives_token(url: str) -> bool:
    with suppress(OSError, BenchmarkError):
        Client(url).generate(random_tokens(8), 1)
        return True
    return False


def _is_healthy(url: str) -> bool:
    with suppress(OSError, BenchmarkError), BlockingClient(url, None, TIMEOUT_SECONDS).open("/health"):
        return True
    return False


def busy_cores() -> float:
    """Returns how many cores other programs keep busy."""

    def busy_seconds() -> float:
        user, nice, system = Path("/proc/stat").read_text().split()[1:4]
        return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")

    before = busy_seconds()
    time.sleep(1)
    return busy_seconds() - before
