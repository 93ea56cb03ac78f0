"""Rank 0's hold on all the ranks."""

import threading
from collections.abc import Callable, Sequence
from typing import Final

from headrace.backends.ops import HostArray
from headrace.core.errors import HeadraceError
from headrace.runner.distributed.connection import encode
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import LANES, Lane, Links
from headrace.runner.distributed.rpc import Forget, RpcReply, RpcRequest
from headrace.runner.distributed.shard_layout import Shard

_ERRORS: Final = {"memory": MemoryError, "system": OSError, "other": HeadraceError}


class WorkerGroup:
    def __init__(self, shards: Sequence[Shard], own: RankWorker, others: Sequence[Links]) -> None:
        self.shards = shards
        self._own = own
        self._others = others
        self._turns = {lane: threading.Lock() for lane in LANES}

    def tell(self, lane: Lane, order: RpcRequest) -> None:
        """Only the other ranks, and without waiting."""
        data = encode(order)
        for links in self._others:
            links[lane].send(data)

    def forget(self, change: int) -> None:
        self.tell("weights", Forget(change))
        self._own.forget(change)

    def ask(self, lane: Lane, order_for: Callable[[Shard], RpcRequest | None]) -> list[tuple[Shard, HostArray]]:
        """The values that ranks answer with. It raises the first rank's failure, but only once all have answered."""
        own = order_for(self.shards[0])
        # All are encoded before any is sent, so that no reply can be left unread.
        sent = {shard.rank: encode(order) for shard in self.shards[1:] if (order := order_for(shard))}
        with self._turns[lane]:
            for rank, data in sent.items():
                self._others[rank - 1][lane].send(data)
            replies = {0: self._own.answer(own)} if own else {}
            replies |= {rank: self._others[rank - 1][lane].receive(RpcReply) for rank in sent}
        for rank, reply in replies.items():
            if reply.failure:
                raise _ERRORS[reply.failure](f"rank {rank}: {reply.message}")
        return [(self.shards[rank], reply.values) for rank, reply in replies.items() if reply.values is not None]
