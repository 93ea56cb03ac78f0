"""Starts and watches the processes of a node's other ranks."""

import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from msgspec import Struct

from headrace.config.model_args import ModelArgs
from headrace.runner.distributed.connection import encode, write_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.rendezvous import Address

_COMMAND: Final = (sys.executable, "-P", "-m", "headrace.runner.distributed.follower")


class RankLaunch(Struct):
    args: ModelArgs
    rank: int
    address: Address


def start_children(args: ModelArgs, ranks: Iterable[int], address: Address, monitor: FailureMonitor) -> None:
    """Starts a child process for each of `ranks`. The children stay in their parent's OS process group.

    A child reads its `RankLaunch` from standard input, and exits when that closes.
    """
    for rank in ranks:
        child = subprocess.Popen([*_COMMAND, str(rank)], stdin=subprocess.PIPE)
        monitor.on_failure(lambda _, child=child: child.kill())  # type: ignore[misc]
        launch = RankLaunch(args.without_keys(), rank, address)
        threading.Thread(target=_watch, args=[child, launch, monitor], name="headrace-rank", daemon=True).start()


def _watch(child: subprocess.Popen[bytes], launch: RankLaunch, monitor: FailureMonitor) -> None:
    with suppress(OSError):
        write_frame(child.stdin, encode(launch))  # type: ignore[arg-type]
    status = child.wait()
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    monitor.fail_after_grace(f"rank {launch.rank} {how}")
