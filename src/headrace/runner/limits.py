"""Sizes the KV cache, and chooses the batch limits that the launch flags leave open."""

import logging
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.runner.sliding_window import divide_pools, max_window_pages, min_window_pages

logger = logging.getLogger(__name__)

_MAX_RUNNING_REQUESTS: Final = 65_536
_DEFAULT_ADAPTER_SLOTS: Final = 256


class BatchDefaults(Struct, frozen=True):
    running_requests: int
    chunk: int


CPU_DEFAULTS: Final = BatchDefaults(64, 512)


def gpu_defaults(memory: int) -> BatchDefaults:
    """Returns the defaults for a GPU with `memory` free bytes. Smaller chunks save activation memory on a small one."""
    return BatchDefaults(256, 8192 if memory >= 32 << 30 else 2048)


class MemoryEstimate(Struct, frozen=True):
    """The memory that there is and what the model needs of it, in bytes."""

    available: int  # before the weights are loaded
    weights: int
    kv_per_token: int  # in the full-attention layers
    working: int | None = None  # a step's peak on a GPU, where the KV pool takes the rest
    window_per_token: int = 0


class PoolSizes(NamedTuple):
    pages: int
    window_pages: int
    reason: str


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def unconstrained_limits(
    args: ModelArgs, model_context: int, defaults: BatchDefaults, window: int = 0, answer_window: int = 0
) -> Limits:
    """Returns the limits that would apply with unlimited memory."""
    context = args.context_length or model_context
    if context > model_context:
        raise LaunchError(
            f"--context-length {context} is more than the model's {model_context}; "
            "to extend the model, give it a rope_scaling in --json-model-override-args"
        )
    chunk = _chunked_prefill_size(args.chunked_prefill_size, context, defaults.chunk)
    running = args.max_running_requests or defaults.running_requests
    if running > _MAX_RUNNING_REQUESTS:
        raise LaunchError(f"--max-running-requests may be at most {_MAX_RUNNING_REQUESTS}")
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
    window_pages = max_window_pages(limits, args.swa_full_tokens_ratio) if window else 0
    return replace(limits, max_window_tokens=window_pages * PAGE_TOKENS)


def resolve_limits(
    args: ModelArgs,
    model_context: int,
    memory: MemoryEstimate,
    defaults: BatchDefaults = CPU_DEFAULTS,
    window: int = 0,
    answer_window: int = 0,
) -> Limits:
    """Returns the limits that fit in `memory`, and logs them."""
    unconstrained = unconstrained_limits(args, model_context, defaults, window, answer_window)
    context, running = unconstrained.context_length, unconstrained.max_running_requests
    pages, window_pages, reason = pool_pages(args, memory, unconstrained)
    pool, window_pool = pages * PAGE_TOKENS, window_pages * PAGE_TOKENS
    # No step can compute more tokens than the pool holds, and activations are sized by the chunk.
    chunk = min(unconstrained.chunked_prefill_size, pool)
    limits = replace(unconstrained, max_total_tokens=pool, max_window_tokens=window_pool, chunked_prefill_size=chunk)
    logger.info("KV pool: %d tokens, up to %s (%s)", pool, format_bytes(pool * memory.kv_per_token), reason)
    if window:
        size = format_bytes(window_pool * memory.window_per_token)
        logger.info("Sliding-window KV pool (window of %d): %d tokens, up to %s", window, window_pool, size)
    logger.info("Context: %d tokens (%s)", context, "--context-length" if args.context_length else "the model's")
    logger.info("Batches: up to %d requests, and %d prompt tokens a step", running, limits.chunked_prefill_size)
    if pool < context:
        bounded = "a prompt and its answer's window" if answer_window else "a request"
        logger.warning("The KV pool is smaller than the context, so %s may total at most %d tokens", bounded, pool)
    return limits


def with_lora_limits(args: ModelArgs, limits: Limits, by_default: bool) -> Limits:
    """Adds the LoRA limits, if LoRA is on by default or by a flag."""
    if not (by_default or args.enable_lora or args.lora_paths):
        return limits
    slots, rank = args.max_loaded_loras or _DEFAULT_ADAPTER_SLOTS, args.max_lora_rank or limits.max_adapter_rank
    return replace(limits, max_adapters=slots, max_adapter_rank=rank)


def with_room_for_whole_prompts(args: ModelArgs, model_context: int) -> ModelArgs:
    """Raises the chunked prefill size to the context length, for a model that must see each prompt in one step."""
    context = args.context_length or model_context
    chunk = _chunked_prefill_size(args.chunked_prefill_size, context, CPU_DEFAULTS.chunk)
    return replace(args, chunked_prefill_size=max(chunk, context))


def _chunked_prefill_size(requested: int | None, context: int, default: int) -> int:
    if requested is None:
        return default
    if requested == -1:
        return context
    if requested < 1:
        raise LaunchError(f"--chunked-prefill-size must be positive, or -1 to never split a prompt, not {requested}")
    return requested


def pool_pages(args: ModelArgs, memory: MemoryEstimate, unconstrained: Limits) -> PoolSizes:
    """Returns the pages of the full-attention and sliding-window KV pools. Raises `LaunchError` if they cannot fit."""
    budget, budget_text = _budget(args, memory)
    spare, full_cost, window_cost = (
        (budget - memory.weights) // PAGE_TOKENS,
        memory.kv_per_token,
        memory.window_per_token,
    )
    fitting_pages = spare // (full_cost + window_cost)
    if fitting_pages < 1:
        raise LaunchError(
            f"the weights need {format_bytes(memory.weights)}, which leaves no room for KV in {budget_text}"
        )
    max_pages = unconstrained.max_total_tokens // PAGE_TOKENS
    if args.max_total_tokens is not None:
        window_reserve = min_window_pages(unconstrained) * window_cost
        if max_pages * full_cost + window_reserve > spare:
            fitting_pages = max(fitting_pages, (spare - window_reserve) // max(full_cost, 1))
            raise LaunchError(
                f"--max-total-tokens {args.max_total_tokens} is too many: "
                f"only {fitting_pages * PAGE_TOKENS} tokens fit beside the weights in {budget_text}"
            )
        window_pages = min(
            unconstrained.max_window_tokens // PAGE_TOKENS, (spare - max_pages * full_cost) // max(window_cost, 1)
        )
        return PoolSizes(max_pages, window_pages, "--max-total-tokens")
    if args.mem_fraction_static or memory.working is not None:
        pages, reason = fitting_pages, budget_text
    else:
        # The prefix cache fills the pool in time, and the machine may be someone's laptop: take a quarter
        # of what the weights leave, or up to half where that is what one whole context needs.
        pages = max(1, fitting_pages // 4, min(pages_for(unconstrained.context_length), fitting_pages // 2))
        reason = f"a share of {budget_text}"
    window_pages = 0
    if unconstrained.window:
        pages, window_pages = divide_pools(pages, full_cost, window_cost, unconstrained, args.swa_full_tokens_ratio)
    if pages > max_pages:
        return PoolSizes(
            max_pages, window_pages, f"a whole context for each of {unconstrained.max_running_requests} requests"
        )
    return PoolSizes(pages, window_pages, reason)


def _budget(args: ModelArgs, memory: MemoryEstimate) -> tuple[int, str]:
    """Returns the bytes available for weights and KV, and a description of that budget for messages."""
    budget_text = f"{format_bytes(memory.available)} of available memory"
    allowed = int(memory.available * (args.mem_fraction_static or 1))
    if memory.working and allowed > memory.available - memory.working:
        working = f"{format_bytes(memory.working)} for steps, which a lower --chunked-prefill-size would shrink"
        return memory.available - memory.working, f"{budget_text}, less {working}"
    if args.mem_fraction_static:
        budget_text = f"--mem-fraction-static {args.mem_fraction_static:g} of {budget_text}"
    return allowed, budget_text
