"""Settles the limits that the launch arguments leave open."""

import logging
from typing import Final

from msgspec import Struct

from headrace.core.config import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

_DEFAULT_RUNNING_REQUESTS: Final = 64
_MOST_RUNNING_REQUESTS: Final = 65_536
_DEFAULT_CHUNK: Final = 512


class Memory(Struct, frozen=True):
    """All in bytes."""

    available: int  # before the weights are loaded
    weights: int
    kv_per_token: int


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def resolve_limits(args: ServerArgs, model_context: int, memory: Memory) -> Limits:
    context = args.context_length or model_context
    if context > model_context:
        raise LaunchError(
            f"--context-length {context} is more than the model's {model_context}; "
            "to extend the model, give it a rope_scaling in --json-model-override-args"
        )
    chunk = _chunk(args.chunked_prefill_size, context)
    running = args.max_running_requests or _DEFAULT_RUNNING_REQUESTS
    if running > _MOST_RUNNING_REQUESTS:
        raise LaunchError(f"--max-running-requests may be at most {_MOST_RUNNING_REQUESTS}")
    pages, reason = _pool_pages(args, memory, pages_for(context), running)
    pool = pages * PAGE_TOKENS
    # No step can compute more tokens than the pool holds, and activations are sized by the chunk.
    limits = Limits(context, pool, running, min(chunk, pool))
    logger.info("KV pool: %d tokens, up to %s (%s)", pool, format_bytes(pool * memory.kv_per_token), reason)
    logger.info("Context: %d tokens (%s)", context, "--context-length" if args.context_length else "the model's")
    logger.info("Batches: up to %d requests, and %d prompt tokens a step", running, limits.chunked_prefill_size)
    if pool < context:
        logger.warning("The KV pool is smaller than the context, so a request may total at most %d tokens", pool)
    return limits


def _chunk(asked: int | None, context: int) -> int:
    if asked is None:
        return _DEFAULT_CHUNK
    if asked == -1:
        return context
    if asked < 1:
        raise LaunchError(f"--chunked-prefill-size must be positive, or -1 to never split a prompt, not {asked}")
    return asked


def _pool_pages(args: ServerArgs, memory: Memory, context_pages: int, running: int) -> tuple[int, str]:
    budget = int(memory.available * (args.mem_fraction_static or 1))
    room = f"{format_bytes(memory.available)} of available memory"
    if args.mem_fraction_static:
        room = f"--mem-fraction-static {args.mem_fraction_static:g} of {room}"
    fitting = (budget - memory.weights) // (memory.kv_per_token * PAGE_TOKENS)
    if fitting < 1:
        raise LaunchError(f"the weights need {format_bytes(memory.weights)}, which leaves no room for KV in {room}")
    if (asked := args.max_total_tokens) is not None:
        if asked < PAGE_TOKENS:
            raise LaunchError(f"--max-total-tokens {asked} is less than one page of {PAGE_TOKENS} tokens")
        if asked // PAGE_TOKENS > fitting:
            raise LaunchError(
                f"--max-total-tokens {asked} is too many: "
                f"only {fitting * PAGE_TOKENS} tokens fit beside the weights in {room}"
            )
        return asked // PAGE_TOKENS, "--max-total-tokens"
    if args.mem_fraction_static:
        pages, reason = fitting, room
    else:
        # The prefix cache fills the pool in time, and the machine may be someone's laptop: take a quarter
        # of what the weights leave, or up to half where that is what one whole context needs.
        pages, reason = max(1, fitting // 4, min(context_pages, fitting // 2)), f"a share of {room}"
    if pages > running * context_pages:
        return running * context_pages, f"a whole context for each of {running} requests"
    return pages, reason
