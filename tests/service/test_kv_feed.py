import asyncio

import pytest

from headrace.core.kv_events import CacheCleared, PageEvicted, PageStored
from headrace.core.messages import ControlReply, EngineUpdate
from headrace.kv_cache.radix_tree import RadixTree
from headrace.service.reports import kv_feed
from headrace.service.reports.kv_blocks import BlockRemoved, BlockStored, CacheMirror
from headrace.service.reports.kv_feed import BATCH_CHANGES, HistoryGoneError
from tests.service.scripted import IDLE, scripted_service, settle

TOKENS = tuple(range(16))


def chain(pages):
    return [PageStored(page, page - 1 if page else (), TOKENS) for page in range(pages)]


def watched_service(folder, cached=()):
    """Returns the feed, the `watch` values sent to the engine, and a function that reports events."""
    service, engine = scripted_service(folder)
    switches = []

    def send(message):
        switches.append(message.watch)
        events = [CacheCleared(), *cached] if message.watch else []
        engine.deliver(EngineUpdate(IDLE, [], [], [ControlReply(message.call, True, "")], events))

    engine.send = send
    return service.kv_feed, switches, lambda *events: engine.deliver(EngineUpdate(IDLE, [], [], [], list(events)))


def test_a_hash_stands_for_the_namespace_and_the_whole_prefix_and_never_changes():
    mirror = CacheMirror()
    assert mirror.apply([PageStored(9, 8, TOKENS), PageEvicted(9)]) == []
    events = [CacheCleared(), *chain(2), PageStored(2, ("a", ""), TOKENS), PageEvicted(1), PageStored(7, 0, TOKENS)]
    _, first, second, salted, removed, again = mirror.apply(events)
    assert (first, second.parent) == (BlockStored(-6728417240724661241, None, TOKENS, ()), first.hash)
    assert len({first.hash, second.hash, salted.hash}) == 3
    assert (removed, again) == (BlockRemoved(second.hash), second)


def test_pages_with_the_same_tokens_in_different_diffusion_blocks_have_different_hashes():
    tree = RadixTree(block=32)
    tree.watch(True)
    for page in range(2):
        tree.insert(tree.edge_of((), [*TOKENS, *[page] * 16], 0), page)
    _, first, second = CacheMirror().apply(tree.take_events())
    assert first.tokens == second.tokens == TOKENS and first.hash != second.hash


def test_a_large_cache_comes_as_a_snapshot_in_parts_that_live_batches_follow(tiny_model):
    async def scenario():
        feed, _, report = watched_service(tiny_model, chain(2 * BATCH_CHANGES))
        async with feed.subscribe(0) as subscription:
            report(PageEvicted(2 * BATCH_CHANGES - 1))
            *parts, live = [await subscription.read(100) for _ in range(4)]
            assert await subscription.read(0) is None
        assert [(part.snapshot.index, part.snapshot.count) for part in parts] == [(0, 3), (1, 3), (2, 3)]
        assert [batch.sequence for batch in parts] == list(range(live.sequence - 3, live.sequence))
        cleared, *blocks = [change for part in parts for change in part.changes]
        assert cleared == CacheCleared() and len(blocks) == parts[0].snapshot.blocks == 2 * BATCH_CHANGES
        assert (live.snapshot, live.changes) == (None, [BlockRemoved(blocks[-1].hash)])

    asyncio.run(scenario())


def test_a_slow_subscriber_loses_its_place_and_holds_up_nobody(tiny_model, monkeypatch):
    monkeypatch.setattr(kv_feed, "HISTORY_CHANGES", 4)

    async def scenario():
        feed, switches, report = watched_service(tiny_model)
        async with feed.subscribe(0) as slow, feed.subscribe(0) as quick:
            await slow.read(0), await quick.read(0)
            for event in chain(5):
                report(event)
                await quick.read(100)
            with pytest.raises(HistoryGoneError):
                await slow.read(0)
            async with feed.subscribe(slow.cursor + 1) as resumed:
                assert (await resumed.read(0)).sequence == slow.cursor + 2
            for cursor in (slow.cursor, quick.cursor + 1):
                with pytest.raises(HistoryGoneError):
                    await feed.subscribe(cursor).__aenter__()
        assert switches == [True]

    asyncio.run(scenario())


def test_the_engine_reports_only_while_someone_subscribes(tiny_model, monkeypatch):
    monkeypatch.setattr(kv_feed, "LINGER_SECONDS", 0)

    async def scenario():
        feed, switches, report = watched_service(tiny_model, chain(1))
        assert switches == []
        async with feed.subscribe(0):
            pass
        await settle(lambda: switches == [True, False])
        report(PageEvicted(0))  # it was already on its way
        async with feed.subscribe(0) as subscription:
            assert (await subscription.read(0)).snapshot.blocks == 1

    asyncio.run(scenario())
