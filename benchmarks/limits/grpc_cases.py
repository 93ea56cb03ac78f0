"""The limits that are tried over gRPC."""

from dataclasses import replace
from typing import Final

from benchmarks.limits.cases import CONTEXT, VOCABULARY, Limit
from benchmarks.limits.grpc_calls import FLAGS, filled, generate, padded
from benchmarks.limits.requests import ids
from headrace.api.grpc.large_message import MAX_MESSAGES, MAX_NUMBERS, MAX_STRINGS
from headrace.service.protocol.limits import MAX_BODY_BYTES, MAX_N

_SPARE: Final = 16  # for the values of the call itself
_FULL: Final = MAX_BODY_BYTES - 100

_LIMITS: Final = (
    Limit("context", 2000, CONTEXT - 1, lambda size: generate(ids(size))),
    Limit("n", 8, MAX_N, lambda size: generate(n=size)),
    Limit("logit_bias", 100, VOCABULARY, lambda size: generate(logit_bias=dict.fromkeys(map(str, range(size)), 0.5))),
    Limit("message bytes", 100_000, MAX_BODY_BYTES, padded),
    Limit("a message full of ids", _FULL, _FULL, lambda size: generate([5] * size), is_legal=False, refuses=False),
    Limit(
        "numbers",
        30_000,
        MAX_NUMBERS - _SPARE,
        lambda size: filled(mm_inputs={"model_specific_tensors": {"unread": {"shape": [1] * size}}}),
        2 * _SPARE,
    ),
    Limit("strings", 1000, MAX_STRINGS, lambda size: filled(mm_inputs={"modalities": ["image"] * size})),
    Limit(
        "nested messages",
        100,
        MAX_MESSAGES - _SPARE,
        lambda size: filled(mm_inputs={"mm_placeholders": [{}] * size}),
        2 * _SPARE,
    ),
)
GRPC_LIMITS: Final = tuple(replace(limit, name=f"gRPC, {limit.name}", flags=FLAGS) for limit in _LIMITS)
