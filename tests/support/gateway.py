"""The real SMG gateway, on free loopback ports."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.server import TIMEOUT, wait_until


def offline_environment():
    """For a client's process: no hub, and no proxy between it and loopback."""
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return kept | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def free_ports(count):
    """The port after each is free too, for a second replica."""
    ports = []
    with ExitStack() as stack:
        while len(ports) < count:
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            with suppress(OSError, OverflowError):
                stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
                ports.append(port)
    return ports


@contextmanager
def gateway(workers, *flags):
    """Yields a client and the URL of its metrics, once this many workers are healthy."""
    port, metrics_port = free_ports(2)
    command = [
        *(Path(sys.executable).with_name("smg"), "launch", *flags),
        *("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=offline_environment())
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT, trust_env=False) as http:
                wait_until(lambda: process.poll() is not None or is_ready(http, workers))
                assert process.poll() is None, Path(log.name).read_text()
                yield http, f"http://127.0.0.1:{metrics_port}/metrics"
        finally:
            process.kill()
            process.wait()


def is_ready(http, workers):
    with suppress(httpx.TransportError):
        healthy = [worker for worker in http.get("/workers").json()["workers"] if worker["is_healthy"]]
        return len(healthy) == workers and http.get("/readiness").is_success
    return False
