"""Settles the limits that the launch arguments leave open."""

import logging
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.server_args import ServerArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.runner.sliding_window import divide, least_window_pages, most_window_pages

logger = logging.getLogger(__name__)

_MOST_RUNNING_REQUESTS: Final = 65_536
_DEFAULT_ADAPTER_SLOTS: Final = 256


class Defaults(Struct, frozen=True):
    running_requests: int
    chunk: int


CPU_DEFAULTS: Final = Defaults(64, 512)


def gpu_defaults(memory: int) -> Defaults:
    """A small card spends less of its memory on activations."""
    return Defaults(256, 8192 if memory >= 32 << 30 else 2048)


class MemoryEstimate(Struct, frozen=True):
    """All in bytes."""

    available: int  # before the weights are loaded
    weights: int
    kv_per_token: int  # in the layers without a window
    working: int | None = None  # what steps need of a GPU, whose pool takes all the rest
    window_per_token: int = 0


class Pools(NamedTuple):
    pages: int
    window_pages: int
    reason: str


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def widest_limits(
    args: ServerArgs, model_context: int, defaults: Defaults, window: int = 0, answer_window: int = 0
) -> Limits:
    """The limits if memory were no object."""
    context = args.context_length or model_context
    if context > model_context:
        raise LaunchError(
            f"--context-length {context} is more than the model's {model_context}; "
            "to extend the model, give it a rope_scaling in --json-model-override-args"
        )
    chunk = _chunk(args.chunked_prefill_size, context, defaults.chunk)
    running = args.max_running_requests or defaults.running_requests
    if running > _MOST_RUNNING_REQUESTS:
        raise LaunchError(f"--max-running-requests may be at most {_MOST_RUNNING_REQUESTS}")
    pool = args.max_total_tokens or running * pages_for(context) * PAGE_TOKENS
    if pool < PAGE_TOKENS:
        raise LaunchError(f"--max-total-tokens {pool} is less than one page of {PAGE_TOKENS} tokens")
    limits = Limits(
        context,
        pool // PAGE_TOKENS * PAGE_TOKENS,
        running,
        min(chunk, pool),
        window=window,
        answer_window=answer_window,
    )
    window_pages = most_window_pages(limits, args.swa_full_tokens_ratio) if window else 0
    return replace(limits, max_window_tokens=window_pages * PAGE_TOKENS)


def resolve_limits(
    args: ServerArgs,
    model_context: int,
    memory: MemoryEstimate,
    defaults: Defaults = CPU_DEFAULTS,
    window: int = 0,
    answer_window: int = 0,
) -> Limits:
    widest = widest_limits(args, model_context, defaults, window, answer_window)
    context, running = widest.context_length, widest.max_running_requests
    pages, window_pages, reason = pool_pages(args, memory, widest)
    pool, window_pool = pages * PAGE_TOKENS, window_pages * PAGE_TOKENS
    # No step can compute more tokens than the pool holds, and activations are sized by the chunk.
    chunk = min(widest.chunked_prefill_size, pool)
    limits = replace(widest, max_total_tokens=pool, max_window_tokens=window_pool, chunked_prefill_size=chunk)
    logger.info("KV pool: %d tokens, up to %s (%s)", pool, format_bytes(pool * memory.kv_per_token), reason)
    if window:
        size = format_bytes(window_pool * memory.window_per_token)
        logger.info("KV pool of the layers with a window of %d: %d tokens, up to %s", window, window_pool, size)
    logger.info("Context: %d tokens (%s)", context, "--context-length" if args.context_length else "the model's")
    logger.info("Batches: up to %d requests, and %d prompt tokens a step", running, limits.chunked_prefill_size)
    if pool < context:
        bounded = "a prompt and its answer's window" if answer_window else "a request"
        logger.warning("The KV pool is smaller than the context, so %s may total at most %d tokens", bounded, pool)
    return limits


def with_adapters(args: ServerArgs, limits: Limits, by_default: bool) -> Limits:
    if not (by_default or args.enable_lora or args.lora_paths):
        return limits
    slots, rank = args.max_loaded_loras or _DEFAULT_ADAPTER_SLOTS, args.max_lora_rank or limits.max_adapter_rank
    return replace(limits, max_adapters=slots, max_adapter_rank=rank)


def with_room_for_whole_prompts(args: ServerArgs, model_context: int) -> ServerArgs:
    context = args.context_length or model_context
    chunk = _chunk(args.chunked_prefill_size, context, CPU_DEFAULTS.chunk)
    return replace(args, chunked_prefill_size=max(chunk, context))


def _chunk(asked: int | None, context: int, default: int) -> int:
    if asked is None:
        return default
    if asked == -1:
        return context
    if asked < 1:
        raise LaunchError(f"--chunked-prefill-size must be positive, or -1 to never split a prompt, not {asked}")
    return asked


def pool_pages(args: ServerArgs, memory: MemoryEstimate, widest: Limits) -> Pools:
    budget, room = _budget(args, memory)
    spare, full_cost, window_cost = (
        (budget - memory.weights) // PAGE_TOKENS,
        memory.kv_per_token,
        memory.window_per_token,
    )
    fitting = spare // (full_cost + window_cost)
    if fitting < 1:
        raise LaunchError(f"the weights need {format_bytes(memory.weights)}, which leaves no room for KV in {room}")
    most = widest.max_total_tokens // PAGE_TOKENS
    if args.max_total_tokens is not None:
        for_windows = least_window_pages(widest) * window_cost
        if most * full_cost + for_windows > spare:
            fitting = max(fitting, (spare - for_windows) // max(full_cost, 1))
            raise LaunchError(
                f"--max-total-tokens {args.max_total_tokens} is too many: "
                f"only {fitting * PAGE_TOKENS} tokens fit beside the weights in {room}"
            )
        window_pages = min(widest.max_window_tokens // PAGE_TOKENS, (spare - most * full_cost) // max(window_cost, 1))
        return Pools(most, window_pages, "--max-total-tokens")
    if args.mem_fraction_static or memory.working is not None:
        pages, reason = fitting, room
    else:
        # The prefix cache fills the pool in time, and the machine may be someone's laptop: take a quarter
        # of what the weights leave, or up to half where that is what one whole context needs.
        pages = max(1, fitting // 4, min(pages_for(widest.context_length), fitting // 2))
        reason = f"a share of {room}"
    window_pages = 0
    if widest.window:
        pages, window_pages = divide(pages, full_cost, window_cost, widest, args.swa_full_tokens_ratio)
    if pages > most:
        return Pools(most, window_pages, f"a whole context for each of {widest.max_running_requests} requests")
    return Pools(pages, window_pages, reason)


def _budget(args: ServerArgs, memory: MemoryEstimate) -> tuple[int, str]:
    """The bytes for weights and KV, and where they come from."""
    room = f"{format_bytes(memory.available)} of available memory"
    share = int(memory.available * (args.mem_fraction_static or 1))
    if memory.working and share > memory.available - memory.working:
        working = f"{format_bytes(memory.working)} for steps, which a lower --chunked-prefill-size would shrink"
        return memory.available - memory.working, f"{room}, less {working}"
    if args.mem_fraction_static:
        room = f"--mem-fraction-static {args.mem_fraction_static:g} of {room}"
    return share, room
