"""How the tensor-parallel ranks find each other: every other rank opens three connections to rank 0."""

import logging
import socket
import time
from contextlib import suppress
from typing import Final, Literal, get_args

import msgspec
from msgspec import Struct

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.runner.device import resolve_device
from headrace.runner.distributed.connection import RankConnection, decode, encode, read_frame, write_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor, RankLost
from headrace.runner.distributed.launch_check import LaunchTerms, disagreement

logger = logging.getLogger(__name__)

# A lane is one of a rank's connections to rank 0. Messages stay in order within a lane. Steps, weights and KV pages
# each have a lane of their own, so that a step never waits behind a large tensor.
Lane = Literal["steps", "weights", "pages"]
LaneConnections = dict[Lane, RankConnection]
Address = tuple[str, int]

LANES: Final[tuple[Lane, ...]] = get_args(Lane)
# The wait is long, because another machine may first have to download the model.
RENDEZVOUS_SECONDS: Final = 1800.0
# The seconds of silence after which a rank counts as frozen. A GPU rank gets longer, because compiling its kernels
# holds the GIL.
_HEARTBEAT_TIMEOUTS: Final = {"cpu": 10.0, "cuda": 60.0}
_MIN_HEARTBEAT_TIMEOUT: Final = 3.0
_RETRY_SECONDS: Final = 0.2
_HELLO_SECONDS: Final = 2.0
_MAX_HELLO_BYTES: Final = 1 << 20


class _Hello(Struct):
    rank: int
    lane: Lane
    terms: LaunchTerms


def rendezvous_address(args: ModelArgs) -> Address:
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


def admit(
    listener: socket.socket, args: ModelArgs, terms: LaunchTerms, monitor: FailureMonitor
) -> list[LaneConnections]:
    """Accepts ranks 1 and up on rank 0, and returns their connections. Connections from other programs are closed."""
    connections: dict[int, LaneConnections] = {rank: {} for rank in range(1, args.tp_size)}
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    while absent := [rank for rank, lanes in connections.items() if len(lanes) < len(LANES)]:
        listener.settimeout(max(deadline - time.monotonic(), _RETRY_SECONDS))
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            raise monitor.fail(f"rank {absent[0]} did not join within {RENDEZVOUS_SECONDS:g} seconds") from None
        if (hello := _read_hello(connection)) is None:
            connection.close()
            continue
        rank_connection = RankConnection(connection, hello.rank, monitor, _heartbeat_timeout(args))
        if cause := disagreement(terms, hello.terms, hello.rank):
            raise monitor.fail(cause)
        # A rank that is out of range has no entry, and is refused as if all its lanes were taken.
        if hello.lane in connections.get(hello.rank, LANES):
            raise monitor.fail(f"two launches claim rank {hello.rank}; give each machine its own --node-rank")
        connections[hello.rank][hello.lane] = rank_connection
        if hello.lane == LANES[-1]:
            logger.info("Rank %d has joined", hello.rank)
    return list(connections.values())


def join(
    address: Address, args: ModelArgs, rank: int, terms: LaunchTerms, monitor: FailureMonitor
) -> tuple[LaneConnections, str]:
    """Connects to rank 0, which may start later. Returns the connections and this node's address on that route."""
    connections: LaneConnections = {}
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    for lane in LANES:
        connection = _connect(address, deadline, monitor)
        host = connection.getsockname()[0]
        connection.settimeout(RENDEZVOUS_SECONDS)
        try:
            with connection.makefile("wb") as file:
                write_frame(file, encode(_Hello(rank, lane, terms)))
            # Wait for rank 0's first byte, so that the heartbeat timeout starts only once rank 0 has accepted.
            connection.recv(1, socket.MSG_PEEK)
        except OSError as error:
            connection.close()
            raise monitor.fail_after_grace(f"rank 0 did not admit rank {rank}: {error}") from error
        connections[lane] = RankConnection(connection, 0, monitor, _heartbeat_timeout(args))
    return connections, host


def _heartbeat_timeout(args: ModelArgs) -> float:
    return max(_MIN_HEARTBEAT_TIMEOUT, min(_HEARTBEAT_TIMEOUTS[resolve_device(args)], args.server.watchdog_timeout))


def _read_hello(connection: socket.socket) -> _Hello | None:
    connection.settimeout(_HELLO_SECONDS)
    with suppress(OSError, EOFError, msgspec.DecodeError), connection.makefile("rb") as file:
        hello: _Hello = decode(read_frame(file, _MAX_HELLO_BYTES)[0], _Hello)
        return hello
    return None


def _connect(address: Address, deadline: float, monitor: FailureMonitor) -> socket.socket:
    while not monitor.cause:
        try:
            return socket.create_connection(address, _HELLO_SECONDS)
        except (OSError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or time.monotonic() > deadline:
                raise LaunchError(f"--dist-init-addr: cannot reach {address[0]}:{address[1]}: {error}") from error
            time.sleep(_RETRY_SECONDS)
    raise RankLost(monitor.cause)
