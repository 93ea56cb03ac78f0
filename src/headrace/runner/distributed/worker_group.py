"""Sends rank 0's RPC requests to the ranks, and collects their replies."""

import threading
from collections.abc import Callable, Sequence
from typing import Final

from headrace.backends.ops import HostArray
from headrace.core.errors import HeadraceError
from headrace.runner.distributed.connection import encode
from headrace.runner.distributed.rank_worker import RankWorker
from headrace.runner.distributed.rendezvous import LANES, Lane, LaneConnections
from headrace.runner.distributed.rpc import DiscardChange, RpcReply, RpcRequest
from headrace.runner.distributed.shard_layout import Shard

_ERRORS: Final = {"memory": MemoryError, "system": OSError, "other": HeadraceError}


class WorkerGroup:
    """Rank 0's handle on all ranks. It calls its own worker directly, and the others over their connections."""

    def __init__(self, shards: Sequence[Shard], local: RankWorker, followers: Sequence[LaneConnections]) -> None:
        self.shards = shards
        self._local = local
        self._followers = followers
        self._lane_locks = {lane: threading.Lock() for lane in LANES}

    def broadcast(self, lane: Lane, request: RpcRequest) -> None:
        """Sends `request` to the other ranks, without waiting for them."""
        data = encode(request)
        for connections in self._followers:
            connections[lane].send(data)

    def discard_change(self, change_id: int) -> None:
        self.broadcast("weights", DiscardChange(change_id))
        self._local.discard_change(change_id)

    def call(self, lane: Lane, request_for: Callable[[Shard], RpcRequest | None]) -> list[tuple[Shard, HostArray]]:
        """Sends each rank the request that `request_for` returns for its shard, and returns the replies' arrays.

        A rank for which `request_for` returns None is skipped. Raises the failure of the lowest rank that failed, but
        only once all ranks have replied.
        """
        local = request_for(self.shards[0])
        # Encode every request before sending any, so that an encoding error cannot leave a reply unread.
        sent = {shard.rank: encode(request) for shard in self.shards[1:] if (request := request_for(shard))}
        with self._lane_locks[lane]:
            for rank, data in sent.items():
                self._followers[rank - 1][lane].send(data)
            replies = {0: self._local.handle(local)} if local else {}
            replies |= {rank: self._followers[rank - 1][lane].receive(RpcReply) for rank in sent}
        for rank, reply in replies.items():
            if reply.failure:
                raise _ERRORS[reply.failure](f"rank {rank}: {reply.message}")
        return [(self.shards[rank], reply.values) for rank, reply in replies.items() if reply.values is not None]
