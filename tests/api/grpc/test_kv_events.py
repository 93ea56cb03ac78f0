from grpc import StatusCode
from smg_grpc_proto.generated import common_pb2 as common

from tests.api.grpc.worker import Worker, endless, ends_with
from tests.support.server import TIMEOUT


class Router:
    """Mirrors a worker's cache, and checks each event as a gateway would rely on it."""

    def __init__(self, worker):
        self.worker = worker
        self.prefixes = {}  # by hash: the salt, then the tokens
        self.cursor = 0
        self.connect()

    def connect(self):
        request = common.SubscribeKvEventsRequest(start_sequence_number=self.cursor)
        self.stream = self.worker.stub.SubscribeKvEvents(request, TIMEOUT)

    def read_until(self, condition):
        while True:
            batch = next(self.stream)
            assert not self.cursor or batch.sequence_number == self.cursor + (not batch.load.load_only)
            assert batch.load.load_only == (not batch.events)
            self.cursor = batch.sequence_number
            for event in batch.events:
                self.apply(event)
            if condition(batch):
                return batch

    def read_until_cached(self, prompt, salt=""):
        return self.read_until(lambda _: self.cached(prompt, salt) == len(prompt) // 16 * 16)

    def apply(self, event):
        if event.HasField("cleared"):
            self.prefixes.clear()
        for name in event.removed.block_hashes:
            del self.prefixes[name]
        stored = event.stored
        prefix = (
            self.prefixes[stored.parent_block_hash] if stored.HasField("parent_block_hash") else (stored.cache_salt,)
        )
        for block in stored.blocks:
            assert block.block_hash not in self.prefixes and block.block_size == len(block.token_ids) == 16
            prefix = self.prefixes[block.block_hash] = (*prefix, *block.token_ids)

    def cached(self, prompt, salt=""):
        matches = (len(prefix) - 1 for prefix in self.prefixes.values() if prefix == (salt, *prompt[: len(prefix) - 1]))
        return max(matches, default=0)


def prompt(number, length=100):
    return [1000 + number] * 40 + list(range(length - 40))


def test_a_mirror_predicts_every_hit_through_evictions_and_a_resume(tiny_model, worker):
    with Worker(tiny_model, "--max-total-tokens", 512) as small:
        small.complete(prompt(0))
        router = Router(small)
        assert router.read_until_cached(prompt(0)).snapshot.blocks == 6
        hits = []
        for step, number in enumerate([1, 0, 2, 3, 4, 5, 1, 0, 5, 3, 6, 2]):
            if step == 6:
                router.stream.cancel()
            hits.append(router.cached(prompt(number)))
            assert small.complete(prompt(number)).cached_tokens == hits[-1]
            if step == 6:
                router.connect()
            if hits[-1] < 96:
                assert not router.read_until_cached(prompt(number)).HasField("snapshot")
        assert {0, 96} < set(hits)
        late = Router(small)
        late.read_until(lambda batch: True)
        assert (late.prefixes, late.cursor) == (router.prefixes, router.cursor)

    worker.complete(prompt(2))
    elsewhere = Router(worker)
    elsewhere.read_until_cached(prompt(2))
    elsewhere.stream.cancel()
    assert {
        name: prefix for name, prefix in router.prefixes.items() if prefix[1] == 1002
    }.items() <= elsewhere.prefixes.items()

    router.worker = worker
    router.connect()
    with ends_with(StatusCode.OUT_OF_RANGE, "Subscribe from 0"):
        next(router.stream)


def test_namespaces_stay_apart_and_a_flush_clears(worker):
    router = Router(worker)
    for namespace, salt in [({"cache_salt": "a"}, "a"), ({"cache_salt": "a", "extra_key": "b"}, "a\0b")]:
        worker.generate(input_ids=prompt(77), sampling_params={"max_new_tokens": 1}, **namespace)
        router.read_until_cached(prompt(77), salt)
    assert router.cached(prompt(77)) == 0
    assert worker.stub.FlushCache(common.FlushCacheRequest(timeout_s=TIMEOUT)).success
    router.read_until(lambda _: not router.prefixes)
    router.stream.cancel()


def test_load_records_come_without_any_cache_event(worker):
    router = Router(worker)
    first = router.read_until(lambda batch: True).load
    heartbeat = router.read_until(lambda batch: batch.load.load_only).load
    assert heartbeat.sample > first.sample == 1 and heartbeat.max_total_num_tokens == 131072
    worker.post("/pause_generation", {"mode": "in_place"})
    call = worker.stub.Generate(endless())
    load = router.read_until(lambda batch: batch.load.waiting_requests).load
    assert (load.load_only, load.waiting_uncached_tokens, load.queues.waiting) == (True, 3, 1)
    worker.post("/continue_generation", {})
    router.read_until(lambda batch: batch.load.running_requests)
    call.cancel(), router.stream.cancel()
