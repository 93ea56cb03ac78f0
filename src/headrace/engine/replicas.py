"""Data parallelism (`--dp-size`): independent engine replicas, each with its share of the machine."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Final

from msgspec.structs import replace

from headrace.config.compatibility import check_compatibility
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.engine.control_tasks import start_in_thread
from headrace.engine.handle import EngineHandle
from headrace.runner.host import available_memory, usable_threads

MAX_REPLICAS: Final = 256
_PORTS: Final = 65536


def host_memory(args: ModelArgs) -> int:
    """Returns the bytes of host memory that the whole server sizes itself for."""
    return args.host_memory or available_memory()


def replica_args(args: ModelArgs) -> list[ModelArgs]:
    """Returns each replica's arguments, by rank.

    Memory is measured once, here, because each replica's own measurement would depend on what the others had loaded.
    """
    count, port = args.dp_size, args.disaggregation_bootstrap_port
    if count > MAX_REPLICAS:
        raise LaunchError(f"--dp-size may be at most {MAX_REPLICAS}.")
    check_compatibility(args)
    listens = args.disaggregation_mode == "prefill"
    if listens and not 0 < port <= _PORTS - count:
        raise LaunchError(f"--disaggregation-bootstrap-port must be the first of {count} free ports, one a replica.")
    threads = max(1, (args.threads or usable_threads()[0]) // count)
    memory = max(1, host_memory(args) // count)
    return [
        replace(
            args,
            threads=threads,
            host_memory=memory,
            base_gpu_id=args.base_gpu_id + rank * args.tp_size,
            disaggregation_bootstrap_port=port + rank if listens else port,
        )
        for rank in range(count)
    ]


def launch_together(launches: Sequence[Callable[[], EngineHandle]]) -> list[EngineHandle]:
    """Launches the replicas in parallel. If one fails to start, the others are closed."""
    started = list(map(start_in_thread, launches))
    try:
        wait(started)
        return [future.result() for future in started]
    except BaseException:
        for future in started:
            future.add_done_callback(_close)
        raise


def _close(started: Future[EngineHandle]) -> None:
    if not started.exception():
        started.result().close()
