"""The KV cache manager over several cache groups."""

from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.info import Limits
from headrace.core.request import Request
from headrace.kv_cache.manager import KvCacheManager
from tests.support.rig import generate_req, tokens


def test_a_hit_is_the_longest_point_from_which_every_group_can_resume():
    """The last group resumes only at 5 pages, where the one before has lost its window. Both can resume at 2."""
    windows = [PoolSpec(256, CacheKind.SLIDING_WINDOW, window) for window in (33, 17)]
    kv_cache = KvCacheManager(Limits(256, (PoolSpec(256), *windows), 2, 256), prefix_cache=True)
    first, second = (Request(generate_req(serial, tokens(129), 1), 0.0) for serial in range(2))
    kv_cache.admit(first, kv_cache.match_prefix(first))
    first.scheduled = kv_cache.allocate_for_extend(first, 129)
    kv_cache.cache_pages(first)
    assert kv_cache.match_prefix(second).num_pages == 8

    for group, lost in (1, [2, 3]), (2, [5, 6, 7]):
        cached, table = kv_cache.groups[group].cached, first.allocation.page_tables[group]
        cached.unlock([table[index] for index in lost])
        for _ in lost:
            cached.evict()
    assert kv_cache.match_prefix(second).num_pages == 2
