"""Rank 0, which gathers the others and loads the model with them."""

import logging

from headrace.backends.backend import Backend
from headrace.config.server_args import ServerArgs
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.runner.distributed.connection import encode
from headrace.runner.distributed.failure_monitor import FailureMonitor, Stop
from headrace.runner.distributed.launch_check import args_for, local_ranks, terms_of
from headrace.runner.distributed.processes import start_children
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import admit, listen, meeting_place
from headrace.runner.distributed.shard_layout import split
from headrace.runner.distributed.tensor_parallel_model import TensorParallelModel
from headrace.runner.distributed.worker_group import WorkerGroup
from headrace.runner.limits import format_bytes
from headrace.runner.load import Footprint, load_model
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


def load_on_ranks(stop: Stop, args: ServerArgs, backend: Backend | None, beside: Footprint) -> LoadedModel:
    """With `stop` given, a `Load`. Whatever can be refused is refused before another process starts."""
    neighbours, address = local_ranks(args), meeting_place(args)
    own, checkpoint = args_for(args, 0), open_checkpoint(args)
    shards, terms = split(checkpoint.config.architecture, args.tp_size), terms_of(args, checkpoint)
    fuse = FailureMonitor(0, stop)
    with listen(address) as listener, fuse.guard():
        host, port, *_ = listener.getsockname()
        start_children(args, neighbours[1:], (host, port), fuse)
        from headrace.runner.distributed.collectives import Group, host_store
        from headrace.runner.distributed.sharding import Sharding

        logger.info("Waiting for %d more of %d ranks at %s:%d", args.tp_size - 1, args.tp_size, host, port)
        others = admit(listener, args, terms, fuse)
        listener.close()
        store = host_store(listen((host, 0)))
        for links in others:
            links["steps"].send(encode(store.port))
        group = Group(own, 0, store, host, fuse)
        model = load_model(own, backend, beside, Sharding(shards[0], group, len(neighbours)))
        infos = group.exchange(model.info)
        for rank, info in enumerate(infos):
            sizes = format_bytes(info.model.weight_bytes), format_bytes(info.kv_bytes)
            logger.info("Rank %d: %s of weights and up to %s of KV, on %s", rank, *sizes, info.accelerator)
        logger.info("All ranks keep a KV pool of %d tokens", model.info.limits.max_total_tokens)
        return TensorParallelModel(checkpoint, model, infos, WorkerGroup(shards, RankWorker(model, fuse), others), fuse)
