"""How the ranks find each other. Each of the others opens one connection to rank 0 for each lane."""

import logging
import socket
import time
from contextlib import suppress
from typing import Final, Literal, get_args

import msgspec
from msgspec import Struct

from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError
from headrace.runner.device import resolve_device
from headrace.runner.distributed.connection import RankConnection, decode, encode, read_frame, write_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor, RankLost
from headrace.runner.distributed.launch_check import Terms, disagreement

logger = logging.getLogger(__name__)

# A lane keeps its order. There are several, so that no step waits behind a large tensor.
Lane = Literal["steps", "weights", "pages"]
Links = dict[Lane, RankConnection]
Address = tuple[str, int]

LANES: Final[tuple[Lane, ...]] = get_args(Lane)
MEETING_SECONDS: Final = 1800.0  # another machine may first have to download the model
# Seconds of silence after which a rank counts as frozen. Compiling a GPU's kernels holds the GIL for long.
_PATIENCE: Final = {"cpu": 10.0, "cuda": 60.0}
_LEAST_PATIENCE: Final = 3.0
_RETRY_SECONDS: Final = 0.2
_HELLO_SECONDS: Final = 2.0
_MOST_HELLO_BYTES: Final = 1 << 20


class _Hello(Struct):
    rank: int
    lane: Lane
    terms: Terms


def meeting_place(args: ServerArgs) -> Address:
    if args.nnodes == 1:
        return "127.0.0.1", 0
    host, _, port = (args.dist_init_addr or "").rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise LaunchError(f"--dist-init-addr must be HOST:PORT, not {args.dist_init_addr!r}")
    if host in ("0.0.0.0", "[::]"):
        raise LaunchError(f"--dist-init-addr must name machine 0 as the others reach it, which {host} does not")
    return host.strip("[]"), int(port)


def listen(address: Address) -> socket.socket:
    try:
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(resolved, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"--dist-init-addr: cannot listen on {address[0]}:{address[1]}: {error}") from error


def admit(listener: socket.socket, args: ServerArgs, terms: Terms, fuse: FailureMonitor) -> list[Links]:
    """Rank 0's links to ranks 1 and up. Whatever else connects is ignored."""
    links: dict[int, Links] = {rank: {} for rank in range(1, args.tp_size)}
    deadline = time.monotonic() + MEETING_SECONDS
    while absent := [rank for rank, lanes in links.items() if len(lanes) < len(LANES)]:
        listener.settimeout(max(deadline - time.monotonic(), _RETRY_SECONDS))
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            raise fuse.blow(f"rank {absent[0]} did not join within {MEETING_SECONDS:g} seconds") from None
        if (hello := _hear(connection)) is None:
            connection.close()
            continue
        link = RankConnection(connection, hello.rank, fuse, _patience(args))
        if cause := disagreement(terms, hello.terms, hello.rank):
            raise fuse.blow(cause)
        if hello.lane in links.get(hello.rank, LANES):
            raise fuse.blow(f"two launches claim rank {hello.rank}; give each machine its own --node-rank")
        links[hello.rank][hello.lane] = link
        if hello.lane == LANES[-1]:
            logger.info("Rank %d has joined", hello.rank)
    return list(links.values())


def join(address: Address, args: ServerArgs, rank: int, terms: Terms, fuse: FailureMonitor) -> tuple[Links, str]:
    """The links to rank 0, and this machine's address on the way there. Rank 0 may start later."""
    links: Links = {}
    deadline = time.monotonic() + MEETING_SECONDS
    for lane in LANES:
        connection = _connect(address, deadline, fuse)
        host = connection.getsockname()[0]
        connection.settimeout(MEETING_SECONDS)
        try:
            with connection.makefile("wb") as file:
                write_frame(file, encode(_Hello(rank, lane, terms)))
            connection.recv(1, socket.MSG_PEEK)  # silence counts only once rank 0 has taken the connection
        except OSError as error:
            connection.close()
            raise fuse.blow_soon(f"rank 0 did not admit rank {rank}: {error}") from error
        links[lane] = RankConnection(connection, 0, fuse, _patience(args))
    return links, host


def _patience(args: ServerArgs) -> float:
    return max(_LEAST_PATIENCE, min(_PATIENCE[resolve_device(args)], args.watchdog_timeout))


def _hear(connection: socket.socket) -> _Hello | None:
    connection.settimeout(_HELLO_SECONDS)
    with suppress(OSError, EOFError, msgspec.DecodeError), connection.makefile("rb") as file:
        hello: _Hello = decode(read_frame(file, _MOST_HELLO_BYTES)[0], _Hello)
        return hello
    return None


def _connect(address: Address, deadline: float, fuse: FailureMonitor) -> socket.socket:
    while not fuse.cause:
        try:
            return socket.create_connection(address, _HELLO_SECONDS)
        except (OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or time.monotonic() > deadline:
                raise LaunchError(f"--dist-init-addr: cannot reach {address[0]}:{address[1]}: {error}") from error
            time.sleep(_RETRY_SECONDS)
    raise RankLost(fuse.cause)
