"""The `SubscribeKvEvents` gRPC method, which streams the prefix cache's changes to the gateway.

The gateway uses the events to route each prompt to a worker that has its prefix cached. Each event says that a KV block
was stored or removed, or that the cache was cleared. Every message also reports the server's load.
"""

import time
from collections.abc import Sequence
from typing import Final

import msgspec
from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common

from headrace.api.grpc.reports import fill_message
from headrace.api.grpc.rpc import Rpc, StatusError
from headrace.core.errors import RequestError
from headrace.service.protocol.adapter import namespace_parts
from headrace.service.reports.info import Reports
from headrace.service.reports.kv_blocks import BlockEvent, BlockRemoved, BlockStored
from headrace.service.reports.kv_feed import EventBatch, HistoryGoneError, Subscription

_LOAD_CHECK_SECONDS: Final = 0.1
_HEARTBEAT_SECONDS: Final = 1.0  # The gateway stops routing to a worker whose stream falls silent.


async def subscribe(rpc: Rpc, request: common.SubscribeKvEventsRequest) -> None:
    # Without KV events, the gateway estimates each worker's cache from the prompts that it has routed there.
    if rpc.service.args.dp_size > 1:
        raise StatusError(StatusCode.UNIMPLEMENTED, "A server with --dp-size sends no KV events.")
    async with rpc.service.kv_feed.subscribe(request.start_sequence_number) as subscription:
        try:
            await _relay(rpc, subscription)
        except HistoryGoneError as error:
            raise StatusError(StatusCode.DATA_LOSS, f"This subscriber fell behind. {error.message}") from None


async def _relay(rpc: Rpc, subscription: Subscription) -> None:
    """Sends each batch of events with the current load.

    While there are no events, it sends the load alone, whenever the load changes or a heartbeat is due.
    """
    num_sent, sent_at, sent_load = 0, 0.0, None
    while True:
        batch = await subscription.read(_LOAD_CHECK_SECONDS)
        if failure := rpc.service.failure:
            raise RequestError(failure, 503)
        load = _load(rpc.service.reports)
        if batch is None and load == sent_load and time.monotonic() - sent_at < _HEARTBEAT_SECONDS:
            continue
        message = _batch(batch or EventBatch(subscription.cursor, time.time(), ()))
        num_sent, sent_at, sent_load = num_sent + 1, time.monotonic(), load
        message.load.CopyFrom(load)
        message.load.sample, message.load.load_only = num_sent, batch is None
        await rpc.write(message)


def _load(reports: Reports) -> common.EngineLoad:
    load = reports.load(0, ["all"])
    renamed_fields = {
        "running_requests": load["num_running_reqs"],
        "waiting_requests": load["num_waiting_reqs"],
        "waiting_uncached_tokens": load["num_waiting_uncached_tokens"],
        "active_token_usage": load["token_usage"],
    }
    return fill_message(common.EngineLoad(), load | renamed_fields)


def _batch(batch: EventBatch) -> common.KvEventBatch:
    message = common.KvEventBatch(sequence_number=batch.sequence, timestamp=batch.made_at, dp_rank=0)
    if batch.snapshot:
        fill_message(message.snapshot, msgspec.structs.asdict(batch.snapshot))
    _add_events(message, batch.changes)
    return message


def _add_events(message: common.KvEventBatch, changes: Sequence[BlockEvent]) -> None:
    """Appends `changes` to the message's events.

    A stored block joins the previous event if it is the child of that event's last block. Consecutive removals share
    one event too.
    """
    previous: BlockEvent | None = None
    for change in changes:
        if isinstance(change, BlockStored):
            if not (isinstance(previous, BlockStored) and previous.hash == change.parent):
                message.events.add(stored=_stored(change))
            blocks = message.events[-1].stored.blocks
            blocks.add(block_hash=change.hash, token_ids=change.tokens, block_size=len(change.tokens))
        elif isinstance(change, BlockRemoved):
            if not isinstance(previous, BlockRemoved):
                message.events.add()
            message.events[-1].removed.block_hashes.append(change.hash)
        else:
            message.events.add().cleared.SetInParent()
        previous = change


def _stored(first: BlockStored) -> common.KvBlocksStored:
    """Returns a "stored" event that has no blocks yet, for a run of blocks that begins with `first`."""
    salt_and_key, adapter = namespace_parts(first.namespace)
    # Requests share cached blocks only if both their `cache_salt` and their `extra_key` are equal. The message has no
    # field for `extra_key`, so the two are joined into one salt.
    salt = "\0".join(salt_and_key).rstrip("\0") or None
    return common.KvBlocksStored(parent_block_hash=first.parent, cache_salt=salt, lora_name=adapter)
