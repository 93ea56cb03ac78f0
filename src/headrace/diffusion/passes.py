"""A request's share of a step: one pass over its block."""

from typing import Final

from msgspec.structs import replace

from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions
from headrace.core.step import Blank, Filling, LogitEdits, Segment
from headrace.diffusion.canvas import Canvas
from headrace.scheduler.memory import lease_of

_CONFIDENCE_ONLY: Final = LogprobOptions()


def pass_segment(req: Request, canvas: Canvas, start: int, mask: int, repeat_penalty: float) -> Segment:
    """The block at `start`, behind any whole ones that lack their final KV. A finished block thus costs no step."""
    lease, spec, first = lease_of(req), req.spec, req.computed
    tokens = req.tokens[first:start] + canvas.tokens
    req.scheduled = first + len(tokens)
    sampler = replace(spec.sampler, presence_penalty=repeat_penalty) if repeat_penalty else spec.sampler
    never = frozenset([mask])
    too_early = never | spec.stop.token_ids if req.output_length < spec.stop.min_new_tokens else never
    may_end_at = req.prompt_length + spec.stop.min_new_tokens

    def blank(place: int) -> Blank:
        before = [canvas.tokens[place - 1]] if repeat_penalty and place else []
        return Blank(start + place - first, LogitEdits(before, too_early if start + place < may_end_at else never))

    return Segment(
        lease.row,
        lease.serial,
        first,
        tokens,
        lease.page_tables,
        None,
        spec.logprobs or _CONFIDENCE_ONLY,
        adapter=spec.adapter,
        filling=Filling(sampler, list(map(blank, canvas.open_places()))),
    )
