"""A request's share of a step."""

from headrace.core.messages import GenerateReq
from headrace.core.request import Request
from headrace.core.step import PENDING_TOKEN, LogitEdits, Scoring, Segment
from headrace.scheduler.repeats import repeating


def decode_segment(req: Request) -> Segment:
    lease, spec, start = req.lease, req.spec, req.scheduled
    assert lease is not None
    tokens = req.tokens[start:] or [PENDING_TOKEN]
    req.scheduled = start + 1
    edits = _edits(req) if req.edits_logits else None
    segment = Segment(lease.row, lease.serial, start, tokens, lease.page_tables, spec.sampler, spec.logprobs, edits)
    if spec.adapter or spec.pictures:  # setting a field costs more than this test, for every token
        segment.adapter, segment.pictures = spec.adapter, spec.pictures
    return segment


def prefill_segment(req: Request, budget: int) -> Segment:
    lease, start = req.lease, req.scheduled
    assert lease is not None
    end = req.scheduled = min(len(req.tokens), start + budget)
    segment = Segment(lease.row, lease.serial, start, req.tokens[start:end], lease.page_tables, None, req.spec.logprobs)
    segment.token_types, segment.adapter = req.spec.token_types[start:end], req.spec.adapter
    segment.pictures = req.spec.pictures
    if end == len(req.tokens) < req.max_length:
        segment.sampler = req.spec.sampler
        segment.edits = _edits(req) if req.edits_logits else None
    if (unscored := req.first_unscored) is not None:
        first = max(unscored, start)
        if targets := req.tokens[first + 1 : min(end + 1, req.prompt_length)]:
            segment.scoring = Scoring(first - start, targets)
    return segment


def edits_after(spec: GenerateReq, tokens: list[int], unsettled: list[int], allowed: bytes | None) -> LogitEdits:
    """For the draw after a request's `tokens` and some more, which are pending or guessed."""
    prompt_length, stop = len(spec.prompt), spec.stop
    edits = LogitEdits(tokens[prompt_length:] + unsettled if spec.sampler.penalizes else [], allowed=allowed)
    if len(tokens) + len(unsettled) - prompt_length < stop.min_new_tokens and _leaves_a_choice(allowed, stop.token_ids):
        edits.banned = stop.token_ids
    if (ban := spec.sampler.repeat_ban) and (repeats := repeating(ban, tokens, unsettled)):
        banned = edits.banned | repeats
        if len(banned) < ban.vocab_size and _leaves_a_choice(allowed, banned):
            edits.banned = banned
    return edits


def _edits(req: Request) -> LogitEdits:
    return edits_after(req.spec, req.tokens, [PENDING_TOKEN] * (req.scheduled - len(req.tokens)), req.allowed)


def _leaves_a_choice(allowed: bytes | None, banned: frozenset[int]) -> bool:
    """A grammar wins over the minimum length, and over a ban on repeats."""
    if allowed is None:
        return True
    lost = sum(allowed[token // 8] >> token % 8 & 1 for token in banned if token // 8 < len(allowed))
    return int.from_bytes(allowed).bit_count() > lost
