"""Sizes the KV cache, and chooses the batch limits that the launch flags leave open."""

import logging
from collections.abc import Sequence
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.core.cache_group import CacheKind
from headrace.core.errors import LaunchError
from headrace.core.info import Limits
from headrace.core.multimodal import ImageInfo
from headrace.core.step import PAGE_TOKENS, pages_for
from headrace.models.config import ModelConfig
from headrace.runner.pool_sizes import GroupCost, PoolSizer, PoolSizes
from headrace.runner.state_pool import StatePool, size_state_pool, unconstrained_slots

logger = logging.getLogger(__name__)

_MAX_RUNNING_REQUESTS: Final = 65_536
_DEFAULT_ADAPTER_SLOTS: Final = 256
_DEFAULT_VERIFIED_TOKENS: Final = 16
# The limit on the tokens that a step verifies for one request. More would bring no speedup, and the KV pages reserved
# for them would evict cached prefixes.
_MAX_VERIFIED_TOKENS: Final = 64


class BatchDefaults(Struct, frozen=True):
    running_requests: int
    chunk: int  # the chunked prefill size


CPU_DEFAULTS: Final = BatchDefaults(64, 512)


def gpu_defaults(memory: int) -> BatchDefaults:
    """Returns the defaults for a GPU with `memory` free bytes. Smaller chunks save activation memory on a small one."""
    return BatchDefaults(256, 8192 if memory >= 32 << 30 else 2048)


class MemoryEstimate(Struct, frozen=True):
    """The available memory and the model's needs, in bytes."""

    available: int  # the free memory before the weights are loaded
    weights: int
    groups: Sequence[GroupCost]
    working: int | None = None  # the peak memory of a step on a GPU, beyond weights and KV; None on a CPU


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def max_draft_tokens(args: ModelArgs) -> int:
    """Returns the limit on one request's draft tokens in a step, or 0 if speculative decoding is off.

    As in SGLang, `--speculative-num-draft-tokens` also counts the step's input token, so the limit is one less.
    """
    verified = min(args.speculative_num_draft_tokens or _DEFAULT_VERIFIED_TOKENS, _MAX_VERIFIED_TOKENS)
    return verified - 1 if args.speculative_algorithm else 0


def unconstrained_limits(
    args: ModelArgs, model_context: int, groups: Sequence[GroupCost], defaults: BatchDefaults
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
    sizer = PoolSizer(groups, pool // PAGE_TOKENS, context, running, min(chunk, pool), args.swa_full_tokens_ratio)
    state_slots = unconstrained_slots(state, running, pool // PAGE_TOKENS) if (state := _state_cost(groups)) else 0
    return Limits(context, sizer.pools(sizer.unconstrained, state_slots), running, min(chunk, pool))


def resolve_limits(
    args: ModelArgs, model_context: int, memory: MemoryEstimate, defaults: BatchDefaults = CPU_DEFAULTS
) -> Limits:
    """Returns the limits that fit in `memory`, and logs them."""
    unconstrained = unconstrained_limits(args, model_context, memory.groups, defaults)
    sizer = _sizer(args, memory, unconstrained)
    states = _state_pool(args, memory, sizer, unconstrained)
    context, running = unconstrained.context_length, states.max_running_requests
    sizes, reason = _pool_sizes(args, memory, sizer, unconstrained, states.nbytes)
    pool = sizes.pages * PAGE_TOKENS
    # No step can compute more tokens than the pool holds, and activations are sized by the chunk.
    chunk = min(unconstrained.chunked_prefill_size, pool)
    pools = sizer.pools(sizes, states.slots)
    limits = replace(unconstrained, pools=pools, max_running_requests=running, chunked_prefill_size=chunk)
    logger.info("KV pool: %d tokens, up to %s (%s)", pool, format_bytes(pool * sizer.full_cost), reason)
    for spec, group in zip(limits.pools, memory.groups, strict=True):
        if spec.sliding_window:
            size = format_bytes(spec.tokens * group.bytes_per_token)
            logger.info("Sliding-window KV pool (window of %d): %d tokens, up to %s", spec.window, spec.tokens, size)
        elif spec.state_slots:
            size, total = format_bytes(group.bytes_per_slot), format_bytes(states.nbytes)
            logger.info("Recurrent state pool: %d states of %s, up to %s", spec.state_slots, size, total)
    logger.info("Context: %d tokens (%s)", context, "--context-length" if args.context_length else "the model's")
    logger.info("Batches: up to %d requests, and %d prompt tokens a step", running, limits.chunked_prefill_size)
    if pool < context:
        bounded = "a prompt and its answer's window" if limits.has_answer_window else "a request"
        logger.warning("The KV pool is smaller than the context, so %s may total at most %d tokens", bounded, pool)
    return limits


def with_lora_limits(args: ModelArgs, limits: Limits, by_default: bool) -> Limits:
    """Adds the LoRA limits, if LoRA is on by default or by a flag."""
    if not (by_default or args.enable_lora or args.lora_paths):
        return limits
    slots, rank = args.max_loaded_loras or _DEFAULT_ADAPTER_SLOTS, args.max_lora_rank or limits.max_adapter_rank
    return replace(limits, max_adapters=slots, max_adapter_rank=rank)


def longest_context(args: ModelArgs, config: ModelConfig) -> int:
    """An embedding model's own limit is only a default: --context-length may go up to what its positions allow."""
    if config.embedding and not args.context_length:
        return config.embedding.max_tokens
    return config.architecture.rope.context_length


def with_room_for_whole_inputs(
    args: ModelArgs, config: ModelConfig, images: ImageInfo | None, on_cuda: bool
) -> ModelArgs:
    """Raises the chunked prefill size, for a model that must see each prompt or each image in one step."""
    default = (gpu_defaults(0) if on_cuda else CPU_DEFAULTS).chunk
    context = args.context_length or longest_context(args, config)
    chunk = _chunked_prefill_size(args.chunked_prefill_size, context, default)
    if config.embedding and config.embedding.whole_prompts:
        return replace(args, chunked_prefill_size=max(chunk, context))
    if images and images.bidirectional and args.chunked_prefill_size != -1 and chunk < images.max_item_tokens:
        tokens = images.max_item_tokens
        logger.info("The chunked prefill size is raised to %d, because this model cannot split an image", tokens)
        return replace(args, chunked_prefill_size=tokens)
    return args


def _chunked_prefill_size(requested: int | None, context: int, default: int) -> int:
    if requested is None:
        return default
    if requested == -1:
        return context
    if requested < 1:
        raise LaunchError(f"--chunked-prefill-size must be positive, or -1 to never split a prompt, not {requested}")
    return requested


def check_pools_fit(args: ModelArgs, memory: MemoryEstimate, unconstrained: Limits) -> None:
    sizer = _sizer(args, memory, unconstrained)
    _pool_sizes(args, memory, sizer, unconstrained, _state_pool(args, memory, sizer, unconstrained).nbytes)


def _sizer(args: ModelArgs, memory: MemoryEstimate, unconstrained: Limits) -> PoolSizer:
    return PoolSizer(
        memory.groups,
        pages_for(unconstrained.max_sequence_tokens),
        unconstrained.context_length,
        unconstrained.max_running_requests,
        unconstrained.chunked_prefill_size,
        args.swa_full_tokens_ratio,
    )


def _state_cost(groups: Sequence[GroupCost]) -> GroupCost | None:
    return next((group for group in groups if group.kind is CacheKind.RECURRENT), None)


def _state_pool(args: ModelArgs, memory: MemoryEstimate, sizer: PoolSizer, unconstrained: Limits) -> StatePool:
    """Returns the pool of recurrent states, which is empty for most models. Raises `LaunchError` if it cannot fit."""
    (budget, budget_text), running = _budget(args, memory), unconstrained.max_running_requests
    free = budget - memory.weights
    # If the weights do not fit, `_pool_sizes` says so.
    if (cost := _state_cost(memory.groups)) is None or free <= 0:
        return StatePool(0, running, 0)
    max_kv_bytes = (sizer.unconstrained.pages * sizer.full_cost + sizer.min_window_budget) * PAGE_TOKENS
    max_slots = max(pool.state_slots for pool in unconstrained.pools)
    states = size_state_pool(args, cost, max_slots, running, free, max_kv_bytes, _is_frugal(args, memory))
    if states.nbytes + (sizer.full_cost + sizer.window_cost) * PAGE_TOKENS > free:
        advice = "; lower --max-running-requests" if states.max_running_requests > 1 else ""
        raise LaunchError(
            f"{states.slots} recurrent states need {format_bytes(states.nbytes)}, "
            f"which leaves no room for KV beside the weights in {budget_text}{advice}"
        )
    return states


def _is_frugal(args: ModelArgs, memory: MemoryEstimate) -> bool:
    """Returns whether the pools should leave most memory free, because the machine may be someone's laptop."""
    return not args.mem_fraction_static and memory.working is None


def _pool_sizes(
    args: ModelArgs, memory: MemoryEstimate, sizer: PoolSizer, unconstrained: Limits, state_bytes: int
) -> tuple[PoolSizes, str]:
    """Returns the sizes of all KV pools, and the reason for them. Raises `LaunchError` if they cannot fit."""
    budget, budget_text = _budget(args, memory)
    # `PoolSizer` takes budgets in bytes divided by `PAGE_TOKENS`.
    kv_budget = (budget - memory.weights - state_bytes) // PAGE_TOKENS
    page_cost = max(sizer.full_cost + sizer.window_cost, 1)  # A model with only recurrent layers has no KV.
    fitting_pages = kv_budget // page_cost
    if fitting_pages < 1:
        raise LaunchError(
            f"the weights need {format_bytes(memory.weights)}, which leaves no room for KV in {budget_text}"
        )
    max_pages = sizer.unconstrained.pages
    if args.max_total_tokens is not None:
        if max_pages * sizer.full_cost + sizer.min_window_budget > kv_budget:
            fitting_pages = max(fitting_pages, (kv_budget - sizer.min_window_budget) // max(sizer.full_cost, 1))
            raise LaunchError(
                f"--max-total-tokens {args.max_total_tokens} is too many: "
                f"only {fitting_pages * PAGE_TOKENS} tokens fit beside the weights in {budget_text}"
            )
        return sizer.fill_windows(kv_budget), "--max-total-tokens"
    if not _is_frugal(args, memory):
        pages, reason = fitting_pages, budget_text
    else:
        # The prefix cache fills the whole pool over time. So take only a quarter of the memory that the weights leave,
        # or up to half if one whole context needs that much. Recurrent states count towards that share.
        taken = state_bytes // (page_cost * PAGE_TOKENS)
        quarter, half = (max((fitting_pages + taken) // n - taken, fitting_pages // (2 * n)) for n in (4, 2))
        pages = max(1, quarter, min(pages_for(unconstrained.context_length), half))
        reason = f"a share of {budget_text}"
    sizes = sizer.divide(pages)
    if sizes.pages > max_pages:
        reason = f"a whole context for each of {unconstrained.max_running_requests} requests"
        return replace(sizes, pages=max_pages), reason
    return sizes, reason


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
