"""Sends a call, and measures its effect on the server's memory."""

import http.client
import json
import select
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

TIMEOUT_SECONDS: Final = 900


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    leave_after: float | None = None  # seconds without a reply, after which the client hangs up
    inflated_bytes: int = 0  # of a compressed body


@dataclass(frozen=True)
class Exchange:
    status: int  # 0 if the client left
    nbytes: int  # of the request and the reply
    start_of_reply: bytes = b""


def post(path: str, **body: object) -> Request:
    return Request(path, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)


def send(url: str, request: Request) -> Exchange:
    """Sends a request. The reply is counted and discarded, so that the client takes little CPU from the server."""
    nbytes = request.inflated_bytes or len(request.body)
    with closing(connect(url)) as connection:
        with suppress(ConnectionError):  # the server may refuse before it has read everything
            connection.request("POST", request.path, request.body, dict(request.headers))
        if request.leave_after is not None and not select.select([connection.sock], [], [], request.leave_after)[0]:
            return Exchange(0, nbytes)
        response = connection.getresponse()
        start = piece = response.read(1 << 16)
        while piece:
            nbytes += len(piece)
            piece = response.read(1 << 16)
        return Exchange(response.status, nbytes, start[:300])


def memory_mib(pid: int, kind: str) -> float:
    """Returns a process's memory: `kind` is VmRSS for the current value, or VmHWM for the peak since `reset_peak`."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
