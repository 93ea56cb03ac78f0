"""The processes of a machine's other ranks."""

import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
from headrace.runner.distributed.connection import encode, write_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.rendezvous import Address

_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.runner.distributed.follower")


class Brief(Struct):
    args: ServerArgs
    rank: int
    address: Address


def start_children(args: ServerArgs, ranks: Iterable[int], address: Address, fuse: FailureMonitor) -> None:
    """Each gets its `Brief` on its standard input, and exits when that closes. They share this process's group."""
    for rank in ranks:
        child = subprocess.Popen([*_COMMAND, str(rank)], stdin=subprocess.PIPE)
        fuse.on_blow(lambda _, child=child: child.kill())  # type: ignore[misc]
        brief = Brief(replace(args, api_key=None, admin_api_key=None), rank, address)
        threading.Thread(target=_watch, args=[child, brief, fuse], name="headrace-rank", daemon=True).start()


def _watch(child: subprocess.Popen[bytes], brief: Brief, fuse: FailureMonitor) -> None:
    with suppress(OSError):
        write_frame(child.stdin, encode(brief))  # type: ignore[arg-type]
    status = child.wait()
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    fuse.blow_soon(f"rank {brief.rank} {how}")
