"""How many connections each protocol may hold, given the process's limit on open files."""

import resource
from typing import Final

from msgspec import Struct

MAX_CONNECTIONS: Final = 32_768

_WANTED_FILES: Final = 65_536
_MIN_RESERVED_FILES: Final = 128  # the files kept for weights, pipes, downloads and peer workers


class ConnectionLimits(Struct, frozen=True):
    http: int
    grpc: int


def raise_file_limit() -> None:
    """Raises the process's soft limit on open files.

    Each connection takes a file descriptor, and a GPU server can run more requests at once than the usual limit of
    1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))


def connection_limits(with_grpc: bool) -> ConnectionLimits:
    """Divides the open-file limit between HTTP and gRPC, after setting some files aside for other uses.

    gRPC gets the smaller part, because one gRPC connection carries many requests at once.
    """
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    total = min(MAX_CONNECTIONS, max(files // 2, files - max(_MIN_RESERVED_FILES, files // 8)))
    grpc = total // 4 if with_grpc else 0
    return ConnectionLimits(total - grpc, grpc)
