"""Rank 0, which starts the local ranks, waits for all ranks to join, and loads the model with them."""

import logging

from headrace.backends.backend import Backend
from headrace.config.model_args import ModelArgs
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.distributed.connection import encode
from headrace.runner.distributed.failure_monitor import FailureMonitor, Stop
from headrace.runner.distributed.launch_check import args_for_rank, launch_terms, local_ranks
from headrace.runner.distributed.processes import start_children
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import admit, listen, rendezvous_address
from headrace.runner.distributed.shard_layout import split_model
from headrace.runner.distributed.tensor_parallel_model import TensorParallelModel
from headrace.runner.distributed.worker_group import WorkerGroup
from headrace.runner.limits import format_bytes
from headrace.runner.load import Footprint, load_model
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


def load_on_ranks(stop: Stop, args: ModelArgs, backend: Backend | None, reserved: Footprint) -> LoadedModel:
    """Loads a tensor-parallel model. With `stop` bound, this is a `ModelLoader`.

    The flags and the checkpoint are checked first, so that a bad launch fails before any other process starts.
    """
    ranks_on_node, address = local_ranks(args), rendezvous_address(args)
    rank_args, checkpoint = args_for_rank(args, 0), open_checkpoint(args)
    shards, terms = split_model(checkpoint.config.architecture, args.tp_size), launch_terms(args, checkpoint)
    monitor = FailureMonitor(0, stop)
    with listen(address) as listener, monitor.guard():
        host, port, *_ = listener.getsockname()
        start_children(args, ranks_on_node[1:], (host, port), monitor)
        from headrace.runner.distributed.collectives import RankGroup, host_store
        from headrace.runner.distributed.sharding import RankShardSpec

        logger.info("Waiting for %d more of %d ranks at %s:%d", args.tp_size - 1, args.tp_size, host, port)
        followers = admit(listener, args, terms, monitor)
        listener.close()
        store = host_store(listen((host, 0)))
        for connections in followers:
            connections["steps"].send(encode(store.port))
        group = RankGroup(rank_args, 0, store, host, monitor)
        model = load_model(rank_args, backend, reserved, RankShardSpec(shards[0], group, len(ranks_on_node)))
        infos = group.all_gather_object(model.info)
        for rank, info in enumerate(infos):
            sizes = format_bytes(info.model.weight_bytes), format_bytes(info.kv_bytes)
            logger.info("Rank %d: %s of weights and up to %s of KV, on %s", rank, *sizes, info.accelerator)
        logger.info("All ranks keep a KV pool of %d tokens", model.info.limits.max_total_tokens)
        return TensorParallelModel(
            checkpoint, model, infos, WorkerGroup(shards, RankWorker(model, monitor), followers), monitor
        )
