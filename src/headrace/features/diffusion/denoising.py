"""A request's share of a step: one pass over its block."""

from typing import Final

from msgspec.structs import replace

from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.core.step import DenoisingStep, LogitEdits, MaskedPosition, ScheduledRequest
from headrace.features.diffusion.block_state import BlockState
from headrace.scheduler.memory import allocation_of

_CONFIDENCE_ONLY: Final = LogprobOptions()


def pass_segment(req: Request, canvas: BlockState, start: int, mask: int, repeat_penalty: float) -> ScheduledRequest:
    """The block at `start`, behind any whole ones that lack their final KV. A finished block thus costs no step."""
    allocation, spec, first = allocation_of(req), req.spec, req.computed
    tokens = req.tokens[first:start] + canvas.tokens
    req.scheduled = first + len(tokens)
    sampler = replace(spec.sampler, presence_penalty=repeat_penalty) if repeat_penalty else spec.sampler
    never = frozenset([mask])
    too_early = never | spec.stop.token_ids if req.output_length < spec.stop.min_new_tokens else never
    may_end_at = req.prompt_length + spec.stop.min_new_tokens

    def blank(place: int) -> MaskedPosition:
        before = [canvas.tokens[place - 1]] if repeat_penalty and place else []
        return MaskedPosition(
            start + place - first, LogitEdits(before, too_early if start + place < may_end_at else never)
        )

    return ScheduledRequest(
        allocation.batch_slot,
        allocation.serial,
        first,
        tokens,
        allocation.page_tables,
        None,
        spec.logprobs or _CONFIDENCE_ONLY,
        adapter=spec.adapter,
        filling=DenoisingStep(sampler, list(map(blank, canvas.open_places()))),
    )
