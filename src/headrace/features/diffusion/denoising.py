"""Builds a request's denoising step: a forward pass over one diffusion block that samples at several positions."""

from typing import Final

from msgspec.structs import replace

from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.core.step import DenoisingStep, LogitEdits, MaskedPosition, ScheduledRequest
from headrace.features.diffusion.block_state import BlockState
from headrace.kv_cache.group_manager import allocation_of

# The algorithm ranks sampled tokens by their logprobs, so these are computed even if the client asks for none.
_CONFIDENCE_ONLY: Final = LogprobOptions()


def schedule_denoising(
    req: Request, block_state: BlockState, start: int, mask: int, repeat_penalty: float
) -> ScheduledRequest:
    """Schedules a denoising step for the diffusion block that begins at position `start` of the request.

    If the last step on the previous block changed a token, that block's KV is outdated. This step then recomputes the
    finished block too, which saves a separate forward pass.
    """
    allocation, params, first = allocation_of(req), req.params, req.computed
    tokens = req.tokens[first:start] + block_state.tokens
    req.scheduled = first + len(tokens)
    # `repeat_penalty` is applied as a presence penalty whose history is only the token at the preceding position.
    sampler = replace(params.sampler, presence_penalty=repeat_penalty) if repeat_penalty else params.sampler
    # The mask token is always banned, and the stop tokens are banned until `min_new_tokens` is reached.
    always_banned = frozenset([mask])
    banned_before_min = (
        always_banned | params.stop.token_ids if req.output_length < params.stop.min_new_tokens else always_banned
    )
    may_end_at = req.prompt_length + params.stop.min_new_tokens

    def masked_position(position: int) -> MaskedPosition:
        previous_token = [block_state.tokens[position - 1]] if repeat_penalty and position else []
        return MaskedPosition(
            start + position - first,
            LogitEdits(previous_token, banned_before_min if start + position < may_end_at else always_banned),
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
