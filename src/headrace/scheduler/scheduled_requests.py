"""Builds the `ScheduledRequest` for a decode step or a prefill chunk."""

from headrace.core.messages import GenerateReq
from headrace.core.request import Request
from headrace.core.step import PENDING_TOKEN, LogitEdits, PromptLogprobsRequest, ScheduledRequest
from headrace.scheduler.ngram_ban import banned_tokens


def schedule_decode(req: Request) -> ScheduledRequest:
    """Schedules the request's next token, and advances `req.scheduled`."""
    allocation, params, start = req.allocation, req.params, req.scheduled
    assert allocation is not None
    # If the step that samples the input token is still in flight, the runner fills that token in.
    tokens = req.tokens[start:] or [PENDING_TOKEN]
    req.scheduled = start + 1
    edits = _edits(req) if req.edits_logits else None
    scheduled_req = ScheduledRequest(
        allocation.batch_slot,
        allocation.serial,
        start,
        tokens,
        allocation.page_tables,
        params.sampler,
        params.logprobs,
        edits,
    )
    # This function runs for every token, and most requests have neither an adapter nor images. Checking for them is
    # cheaper than always setting both fields.
    if params.adapter or params.mm_items:
        scheduled_req.adapter, scheduled_req.mm_items = params.adapter, params.mm_items
    return scheduled_req


def schedule_prefill(req: Request, budget: int) -> ScheduledRequest:
    """Schedules a prefill chunk of up to `budget` tokens, and advances `req.scheduled`."""
    allocation, start = req.allocation, req.scheduled
    assert allocation is not None
    end = req.scheduled = min(len(req.tokens), start + budget)
    scheduled_req = ScheduledRequest(
        allocation.batch_slot,
        allocation.serial,
        start,
        req.tokens[start:end],
        allocation.page_tables,
        None,
        req.params.logprobs,
    )
    scheduled_req.token_types, scheduled_req.adapter = req.params.token_types[start:end], req.params.adapter
    scheduled_req.mm_items = req.params.mm_items
    # Only the last chunk samples a token, and only if the request is to generate one.
    if end == len(req.tokens) < req.max_length:
        scheduled_req.sampler = req.params.sampler
        scheduled_req.edits = _edits(req) if req.edits_logits else None
    # The logits at one position give the logprob of the prompt token at the next position.
    if (next_logprob := req.next_prompt_logprob) is not None:
        first = max(next_logprob, start)
        if targets := req.tokens[first + 1 : min(end + 1, req.prompt_length)]:
            scheduled_req.prompt_logprobs = PromptLogprobsRequest(first - start, targets)
    return scheduled_req


def edits_after(params: GenerateReq, tokens: list[int], uncommitted: list[int], allowed: bytes | None) -> LogitEdits:
    """Returns the logit edits for sampling after `tokens` and `uncommitted`, which are pending or draft tokens."""
    prompt_length, stop = len(params.prompt), params.stop
    edits = LogitEdits(tokens[prompt_length:] + uncommitted if params.sampler.penalizes else [], allowed=allowed)
    output_length = len(tokens) + len(uncommitted) - prompt_length
    if output_length < stop.min_new_tokens and _leaves_a_token(allowed, stop.token_ids):
        edits.banned = stop.token_ids
    if (ban := params.sampler.ngram_ban) and (repeats := banned_tokens(ban, tokens, uncommitted)):
        banned = edits.banned | repeats
        if len(banned) < ban.vocab_size and _leaves_a_token(allowed, banned):
            edits.banned = banned
    return edits


def _edits(req: Request) -> LogitEdits:
    return edits_after(req.params, req.tokens, [PENDING_TOKEN] * (req.scheduled - len(req.tokens)), req.allowed)


def _leaves_a_token(allowed: bytes | None, banned: frozenset[int]) -> bool:
    """Returns whether the grammar mask `allowed` permits any token that is not in `banned`.

    If it does not, the caller drops the ban, so the grammar wins over `min_new_tokens` and the n-gram ban.
    """
    if allowed is None:
        return True
    # This counts the banned tokens whose bit is set in the mask.
    lost = sum(allowed[token // 8] >> token % 8 & 1 for token in banned if token // 8 < len(allowed))
    return int.from_bytes(allowed).bit_count() > lost
