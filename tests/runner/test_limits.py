import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind, PoolSpec
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.runner.limits import MemoryEstimate, resolve_limits
from headrace.runner.pool_sizes import GroupCost

# Beside the weights, 64,000 tokens fit.
MEMORY = MemoryEstimate(available=100_000_000, weights=36_000_000, groups=[GroupCost(1000)])


def resolve(model_context=4096, **args):
    return resolve_limits(ModelArgs(model_path="model", **args), model_context, MEMORY)


@pytest.mark.parametrize(
    ("args", "limits"),
    [
        ({}, Limits(4096, (PoolSpec(16_000),), 64, 512)),
        ({"model_context": 20_000}, Limits(20_000, (PoolSpec(20_000),), 64, 512)),
        ({"model_context": 131_072}, Limits(131_072, (PoolSpec(32_000),), 64, 512)),
        ({"max_running_requests": 2, "context_length": 100}, Limits(100, (PoolSpec(224),), 2, 224)),
        ({"mem_fraction_static": 0.84}, Limits(4096, (PoolSpec(48_000),), 64, 512)),
        ({"max_total_tokens": 1000}, Limits(4096, (PoolSpec(992),), 64, 512)),
        ({"max_total_tokens": 64_015, "max_running_requests": 1}, Limits(4096, (PoolSpec(64_000),), 1, 512)),
        ({"chunked_prefill_size": -1}, Limits(4096, (PoolSpec(16_000),), 64, 4096)),
        ({"chunked_prefill_size": 1, "context_length": 4096}, Limits(4096, (PoolSpec(16_000),), 64, 1)),
        ({"chunked_prefill_size": 10**12}, Limits(4096, (PoolSpec(16_000),), 64, 16_000)),
    ],
)
def test_limits_are_resolved(args, limits):
    assert resolve(**args) == limits


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ({"context_length": 4097}, "--context-length 4097 is more than the model's 4096"),
        ({"max_total_tokens": 15}, "--max-total-tokens 15 is less than one page"),
        ({"max_total_tokens": 64_016}, "--max-total-tokens 64016 .* only 64000 tokens fit"),
        ({"max_total_tokens": 10**400}, "only 64000 tokens fit"),
        ({"max_running_requests": 10**12}, "--max-running-requests"),
        ({"mem_fraction_static": 0.3}, "no room for KV in --mem-fraction-static 0.3"),
        ({"chunked_prefill_size": 0}, "--chunked-prefill-size"),
        ({"chunked_prefill_size": -2}, "--chunked-prefill-size"),
    ],
)
def test_an_impossible_limit_names_its_flag(args, named):
    with pytest.raises(LaunchError, match=named):
        resolve(**args)


def sizes(groups, context=131_072, **args):
    limits = resolve_limits(
        ModelArgs(model_path="model", **args), context, MemoryEstimate(100_000_000, 36_000_000, groups)
    )
    tokens = tuple(pool.tokens for pool in limits.pools)
    assert sum(count * group.bytes_per_token for count, group in zip(tokens, groups, strict=True)) <= 64_000_000
    return tokens


def sliding(cost, window):
    return GroupCost(cost, CacheKind.SLIDING_WINDOW, window)


def pools(full_cost, **args):
    """Returns both pool sizes for a sliding window of 1,024. One window and one prefill chunk take 1,552 tokens."""
    return sizes([GroupCost(full_cost), sliding(1000 - full_cost, 1024)], **args)


@pytest.mark.parametrize(
    ("full_cost", "args", "expected"),
    [
        (200, {"context": 4096}, (16_000, 16_000)),
        (200, {}, (80_000, 20_000)),
        (100, {}, (131_072, 20_992)),
        (0, {}, (131_072 + 8 * 32_000, 32_000)),
        (200, {"max_running_requests": 1}, (131_072, 5216)),
        (200, {"swa_full_tokens_ratio": 0.25}, (80_000, 20_000)),
        (200, {"swa_full_tokens_ratio": 0.001, "max_total_tokens": 8000}, (8000, 1552)),
        (200, {"max_total_tokens": 300_000}, (300_000, 4992)),
        (0, {"max_total_tokens": 512}, (512, 512)),
        (200, {"mem_fraction_static": 0.37}, (992, 992)),
    ],
)
def test_memory_is_divided_between_full_attention_and_sliding_windows(full_cost, args, expected):
    assert pools(full_cost, **args) == expected


def test_the_window_pool_keeps_room_for_a_window_and_a_chunk():
    with pytest.raises(LaunchError, match="only 313792 tokens fit"):
        pools(200, max_total_tokens=320_000)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, (93_056, 93_056, 20_000, 13_472)),
        ({"max_total_tokens": 300_000}, (300_000, 300_000, 4992, 4992)),
        ({"max_total_tokens": 315_000}, (314_992, 314_992, 1552, 944)),
    ],
)
def test_any_number_of_groups_share_one_budget(args, expected):
    """A short window stops at what it can use, and a long one keeps room for a window and a chunk."""
    assert sizes([GroupCost(150), GroupCost(50), sliding(400, 1024), sliding(400, 64)], **args) == expected
