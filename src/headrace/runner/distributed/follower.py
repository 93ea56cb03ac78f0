"""The ranks other than rank 0. Run as a program, this is a child process of the first rank on its node."""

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
from headrace.config.model_args import ModelArgs
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.distributed import rpc
from headrace.runner.distributed.connection import RankConnection, decode, encode, read_frame
from headrace.runner.distributed.failure_monitor import FailureMonitor, RankLost
from headrace.runner.distributed.launch_check import args_for_rank, launch_terms, local_ranks
from headrace.runner.distributed.processes import RankLaunch, start_children
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import Address, join, rendezvous_address
from headrace.runner.distributed.shard_layout import split_model
from headrace.runner.load import load_model

logger = logging.getLogger("headrace.runner.distributed.follower")

# After this long without a step, rank 0 is taken to have finished its graceful shutdown.
_QUIET_SECONDS: Final = 2.0


def serve_node(args: ModelArgs) -> NoReturn:
    """Runs the ranks of a node other than node 0. The node serves no port, and runs until any rank ends."""
    first, *others = local_ranks(args)
    stopping = threading.Event()
    address = rendezvous_address(args)
    monitor = FailureMonitor(first, lambda cause: _exit_with_cause(cause, 0 if stopping.is_set() else 1))
    # This raises early if the model cannot be split, before any child process starts.
    split_model(open_checkpoint(args).config.architecture, args.tp_size)
    # Ctrl-C must end the process at once. Python's own handler could not run until a blocked collective had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    start_children(args, others, address, monitor)
    worker = follow(args, first, address, monitor)
    logger.info("Running the steps of rank 0")
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    stopping.wait()
    logger.info("Leaving once the steps have ended, since machine 0 may be draining. Press Ctrl-C to leave now.")
    while worker.idle_seconds < _QUIET_SECONDS:
        time.sleep(_QUIET_SECONDS / 10)
    raise monitor.fail(f"machine {args.node_rank} was stopped")


def follow(
    args: ModelArgs,
    rank: int,
    address: Address,
    monitor: FailureMonitor,
    backend: Backend | None = None,
    parent: int | None = None,
) -> RankWorker:
    """Joins rank 0, loads this rank's shard, and starts the threads that serve rank 0's RPCs.

    `parent` is the pid of rank 0, if rank 0 started this process.
    """
    with monitor.guard():
        from headrace.runner.distributed.collectives import RankGroup, join_store
        from headrace.runner.distributed.sharding import RankShardSpec

        rank_args = args_for_rank(args, rank)
        checkpoint = open_checkpoint(rank_args)
        shard = split_model(checkpoint.config.architecture, args.tp_size)[rank]
        terms = launch_terms(rank_args, checkpoint)
        logger.info("Rank %d is looking for rank 0 at %s:%d", rank, *address)
        connections, host = join(address, rank_args, rank, terms, monitor)
        if parent:
            monitor.on_failure(lambda _: _kill_if_frozen(parent, *connections.values()))
        group = RankGroup(rank_args, rank, join_store(address[0], connections["steps"].receive(int)), host, monitor)
        model = load_model(rank_args, backend, shard_spec=RankShardSpec(shard, group, len(local_ranks(args))))
        group.all_gather_object(model.info)
        worker = RankWorker(model, monitor)
        gc.freeze()
        for connection in connections.values():
            threading.Thread(
                target=_serve_requests, args=[connection, worker, monitor], name="headrace-rank", daemon=True
            ).start()
        return worker


def _serve_requests(connection: RankConnection, worker: RankWorker, monitor: FailureMonitor) -> None:
    with suppress(RankLost), monitor.guard():
        while True:
            match request := connection.receive(rpc.AnyRequest):
                case rpc.RunStep():
                    worker.run(request)
                case rpc.DiscardChange():
                    worker.discard_change(request.change_id)
                case _:
                    connection.send(encode(worker.handle(request)))
            del request


def _kill_if_frozen(parent: int, *connections: RankConnection) -> None:
    """Kills rank 0 if it has stopped sending heartbeats.

    The process that serves the API then notices the failure, even if it has no request for rank 0 at the time.
    """
    if any(connection.timed_out for connection in connections) and os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


def _exit_with_cause(cause: str, status: int) -> NoReturn:
    try:
        print("headrace:", cause, file=sys.stderr, flush=True)
    finally:
        os._exit(status)


def main() -> NoReturn:
    # A supervisor may send SIGTERM to every process of the server. Only the process that serves the API acts on it,
    # because the ranks must keep running while that process drains its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    launch: RankLaunch = decode(read_frame(sys.stdin.buffer)[0], RankLaunch)  # type: ignore[arg-type]
    start_logging(launch.args.server.log_format, launch.rank)
    parent = None if launch.args.node_rank else os.getppid()
    # On node 0, rank 0 prints the cause.
    monitor = FailureMonitor(launch.rank, lambda cause: os._exit(1) if parent else _exit_with_cause(cause, 1))
    threading.Thread(target=follow, args=[launch.args, launch.rank, launch.address, monitor, None, parent]).start()
    # This read blocks until the parent has gone.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
