"""Rank 0, which gathers the others and loads the model with them."""

import logging

from headrace.backends.backend import Backend
from headrace.core.config import ServerArgs
from headrace.models.checkpoint import open_checkpoint
from headrace.ranks.children import start_children
from headrace.ranks.crew import Crew
from headrace.ranks.fuse import Fuse, Stop
from headrace.ranks.layout import split
from headrace.ranks.link import encode
from headrace.ranks.meeting import admit, listen, meeting_place
from headrace.ranks.member import Member
from headrace.ranks.spread import SpreadModel
from headrace.ranks.terms import args_for, local_ranks, terms_of
from headrace.runner.limits import format_bytes
from headrace.runner.load import Footprint, load_model
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


def load_on_ranks(stop: Stop, args: ServerArgs, backend: Backend | None, beside: Footprint) -> LoadedModel:
    """With `stop` given, a `Load`. Whatever can be refused is refused before another process starts."""
    neighbours, address = local_ranks(args), meeting_place(args)
    own, checkpoint = args_for(args, 0), open_checkpoint(args)
    shards, terms = split(checkpoint.config.architecture, args.tp_size), terms_of(args, checkpoint)
    fuse = Fuse(0, stop)
    with listen(address) as listener, fuse.guard():
        host, port, *_ = listener.getsockname()
        start_children(args, neighbours[1:], (host, port), fuse)
        from headrace.ranks.group import Group, host_store
        from headrace.ranks.sharding import Sharding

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
        return SpreadModel(checkpoint, model, infos, Crew(shards, Member(model, fuse), others), fuse)
