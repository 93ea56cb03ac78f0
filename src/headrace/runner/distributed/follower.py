"""Every rank but the first. As a program, it is a child of its machine's first rank."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Final, NoReturn

from headrace.backends.backend import Backend
from headrace.config.logging_setup import start_logging
from headrace.config.server_args import ServerArgs
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.distributed import rpc
from headrace.runner.distributed.connection import RankConnection, decode, encode, read_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor, RankLost
from headrace.runner.distributed.launch_check import args_for, local_ranks, terms_of
from headrace.runner.distributed.processes import Brief, start_children
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import Address, join, meeting_place
from headrace.runner.distributed.shard_layout import split
from headrace.runner.load import load_model

logger = logging.getLogger("headrace.runner.distributed.follower")

_QUIET_SECONDS: Final = 2.0  # without a step, after which rank 0 has nothing left to drain


def serve_node(args: ServerArgs) -> NoReturn:
    """A machine other than the first serves no port, and runs until any rank ends."""
    first, *others = local_ranks(args)
    stopping = threading.Event()
    address, fuse = (
        meeting_place(args),
        FailureMonitor(first, lambda cause: _exit_saying(cause, 0 if stopping.is_set() else 1)),
    )
    split(open_checkpoint(args).config.architecture, args.tp_size)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for a collective to end
    start_children(args, others, address, fuse)
    member = follow(args, first, address, fuse)
    logger.info("Running the steps of rank 0")
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    stopping.wait()
    logger.info("Leaving once the steps have ended, since machine 0 may be draining. Press Ctrl-C to leave now.")
    while member.idle_seconds < _QUIET_SECONDS:
        time.sleep(_QUIET_SECONDS / 10)
    raise fuse.blow(f"machine {args.node_rank} was stopped")


def follow(
    args: ServerArgs,
    rank: int,
    address: Address,
    fuse: FailureMonitor,
    backend: Backend | None = None,
    parent: int | None = None,
) -> RankWorker:
    """Load a shard, which then obeys on threads of its own. `parent` is rank 0's process, if that started this one."""
    with fuse.guard():
        from headrace.runner.distributed.collectives import Group, join_store
        from headrace.runner.distributed.sharding import Sharding

        own = args_for(args, rank)
        checkpoint = open_checkpoint(own)
        shard, terms = split(checkpoint.config.architecture, args.tp_size)[rank], terms_of(own, checkpoint)
        logger.info("Rank %d is looking for rank 0 at %s:%d", rank, *address)
        links, host = join(address, own, rank, terms, fuse)
        if parent:
            fuse.on_blow(lambda _: _kill_if_frozen(parent, *links.values()))
        group = Group(own, rank, join_store(address[0], links["steps"].receive(int)), host, fuse)
        model = load_model(own, backend, share=Sharding(shard, group, len(local_ranks(args))))
        group.exchange(model.info)
        member = RankWorker(model, fuse)
        gc.freeze()
        for link in links.values():
            threading.Thread(target=_obey, args=[link, member, fuse], name="headrace-rank", daemon=True).start()
        return member


def _obey(link: RankConnection, member: RankWorker, fuse: FailureMonitor) -> None:
    with suppress(RankLost), fuse.guard():
        while True:
            match order := link.receive(rpc.AnyOrder):
                case rpc.Run():
                    member.run(order)
                case rpc.Forget():
                    member.forget(order.change)
                case _:
                    link.send(encode(member.answer(order)))
            del order


def _kill_if_frozen(parent: int, *links: RankConnection) -> None:
    """Its front end then learns of it, which it would not while the server is idle."""
    if any(link.silent for link in links) and os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


def _exit_saying(cause: str, status: int) -> NoReturn:
    try:
        print("headrace:", cause, file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def main() -> NoReturn:
    # A supervisor may signal every process of the server, but draining is the front end's call.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    brief: Brief = decode(read_frame(sys.stdin.buffer)[0], Brief)  # type: ignore[arg-type]
    start_logging(brief.args.log_format, brief.rank)
    parent = None if brief.args.node_rank else os.getppid()
    fuse = FailureMonitor(
        brief.rank, lambda cause: os._exit(1) if parent else _exit_saying(cause, 1)
    )  # rank 0 says it there
    threading.Thread(target=follow, args=[brief.args, brief.rank, brief.address, fuse, None, parent]).start()
    os.read(sys.stdin.fileno(), 1)  # until the parent has gone
    os._exit(1)


if __name__ == "__main__":
    main()
