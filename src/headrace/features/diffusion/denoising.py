"""Builds a request's denoising step."""

from typing import Final

from msgspec.structs import replace

from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.core.step import DenoisingStep, LogitEdits, MaskedPosition, ScheduledRequest
from headrace.features.diffusion.block_state import BlockState
from headrace.kv_cache.group_manager import allocation_of

_CONFIDENCE_ONLY: Final = LogprobOptions()


def schedule_denoising(
    req: Request, block_state: BlockState, start: int, mask: int, repeat_penalty: float
) -> ScheduledRequest:
    """Schedules a denoising step for the block at `start`.

    The step also covers any finished blocks whose final KV is still missing, so those need no step of their own.
    """
    allocation, params, first = allocation_of(req), req.params, req.computed
    tokens = req.tokens[first:start] + block_state.tokens
    req.scheduled = first + len(tokens)
    sampler = replace(params.sampler, presence_penalty=repeat_penalty) if repeat_penalty else params.sampler
    # The mask token is always banned, and the stop tokens are banned until `min_new_tokens` is reached.
    never = frozenset([mask])
    too_early = never | params.stop.token_ids if req.output_length < params.stop.min_new_tokens else never
    may_end_at = req.prompt_length + params.stop.min_new_tokens

    def masked_position(position: int) -> MaskedPosition:
        before = [block_state.tokens[position - 1]] if repeat_penalty and position else []
        return MaskedPosition(
            start + position - first, LogitEdits(before, too_early if start + position < may_end_at else never)
        )

    return ScheduledRequest(
        allocation.batch_slot,
        allocation.serial,
        first,
        tokens,
        allocation.page_tables,
        None,
        params.logprobs or _CONFIDENCE_ONLY,
        adapter=params.adapter,
        denoising=DenoisingStep(sampler, list(map(masked_position, block_state.open_positions()))),
    )
