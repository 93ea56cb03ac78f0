"""How one budget of bytes is divided between KV and recurrent states, at the sizes of a 27B hybrid."""

import pytest

from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.runner.limits import CPU_DEFAULTS, MemoryEstimate, gpu_defaults, resolve_limits
from headrace.runner.pool_sizes import GroupCost

GB = 10**9
KV_BYTES, STATE_BYTES, CONTEXT = 65_536, 154_000_000, 262_144


def divide(free, state_bytes=STATE_BYTES, kv_bytes=KV_BYTES, on_gpu=False, draft_tokens=0, **args):
    """Returns the KV tokens, the state slots and the running requests, and the share of `free` that they take."""
    state = GroupCost(
        0, CacheKind.RECURRENT, bytes_per_slot=state_bytes, bytes_per_draft_token=10**6, max_draft_tokens=draft_tokens
    )
    memory = MemoryEstimate(16 * GB + free, 16 * GB, [GroupCost(kv_bytes), state], 0 if on_gpu else None)
    defaults = gpu_defaults(80 * GB) if on_gpu else CPU_DEFAULTS
    limits = resolve_limits(ModelArgs(model_path="model", **args), CONTEXT, memory, defaults)
    (kv, states), running = limits.pools, limits.max_running_requests
    assert limits.max_request_tokens == min(kv.tokens, limits.context_length)
    assert states.max_draft_tokens == draft_tokens
    nbytes = kv.tokens * kv_bytes + states.state_slots * state_bytes + running * draft_tokens * 10**6
    assert nbytes <= free
    return kv.tokens, states.state_slots, running, round(nbytes / free, 2)


@pytest.mark.parametrize(
    ("free", "settings", "expected"),
    [
        (14 * GB, {}, (55_104, 22, 14, 0.5)),
        (2 * GB, {}, (8208, 3, 2, 0.5)),
        (GB // 2, {}, (720, 2, 1, 0.71)),
        (100 * GB, {}, (262_144, 81, 54, 0.3)),
        (14 * GB, {"draft_tokens": 15}, (56_832, 20, 13, 0.5)),
        (14 * GB, {"context_length": 8192}, (20_240, 22, 14, 0.34)),
        (14 * GB, {"max_running_requests": 40}, (29_312, 41, 40, 0.59)),
        (14 * GB, {"max_total_tokens": 200_000}, (200_000, 5, 3, 0.99)),
        (14 * GB, {"max_total_tokens": 64, "max_running_requests": 2}, (64, 6, 2, 0.07)),
        (14 * GB, {"state_bytes": 200_000}, (103_680, 1024, 64, 0.5)),
        (20 * GB, {"on_gpu": True}, (154_784, 64, 42, 1.0)),
        (20 * GB, {"on_gpu": True, "max_total_tokens": 32_768}, (32_768, 115, 76, 0.99)),
        (14 * GB, {"kv_bytes": 0}, (16_777_216, 22, 14, 0.24)),
    ],
)
def test_states_and_kv_share_the_budget(free, settings, expected):
    assert divide(free, **settings) == expected


@pytest.mark.parametrize(
    ("free", "args", "named"),
    [
        (14 * GB, {"max_running_requests": 100}, "101 recurrent states need 14.5 GiB.*lower --max-running-requests"),
        (GB // 4, {}, "2 recurrent states need 293.7 MiB.* of available memory$"),
        (14 * GB, {"max_total_tokens": 213_000}, "--max-total-tokens 213000 is too many"),
        (-GB, {}, "the weights need"),
    ],
)
def test_what_does_not_fit_is_named(free, args, named):
    with pytest.raises(LaunchError, match=named):
        divide(free, **args)
