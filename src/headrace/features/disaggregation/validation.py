"""Validates a peer's `TransferDone` before any of it reaches a grammar, a tokenizer or a model."""

import math

from headrace.core.messages import WeightSpan
from headrace.core.request import Request
from headrace.core.sampling import LogprobOptions, TokenLogprob
from headrace.features.disaggregation.peer_messages import TransferDone


def invalid_field(message: TransferDone, req: Request, vocab_size: int) -> str | None:
    """Returns the name of the first field that cannot be right for this request, or None if all are valid."""
    tokens, options = message.tokens, req.params.logprobs
    if len(tokens) != min(req.params.stop.max_new_tokens, 1):
        return "first token"
    if not all(_is_allowed_token(req, token, vocab_size) for token in tokens):
        return "first token"
    if [entry.token for entry in message.logprobs] != (tokens if options else []):
        return "logprobs"
    if options and not all(_matches_options(entry, options, vocab_size) for entry in message.logprobs):
        return "logprobs"
    if message.cached_tokens > req.prompt_length:
        return "count of cached tokens"
    if message.prefill_spans is not None and not _spans_cover(message.prefill_spans, req.prompt_length):
        return "weight spans"
    return None


def _is_allowed_token(req: Request, token: int, vocab_size: int) -> bool:
    return token < vocab_size and (req.allowed is None or bool(int.from_bytes(req.allowed, "little") >> token & 1))


def _matches_options(entry: TokenLogprob, options: LogprobOptions, vocab_size: int) -> bool:
    return (
        len(entry.top) <= options.top
        and len(entry.asked) == len(options.token_ids)
        and all(0 <= token < vocab_size for token, _ in entry.top)
        and all(map(math.isfinite, [entry.logprob, *entry.asked, *(logprob for _, logprob in entry.top)]))
    )


def _spans_cover(spans: list[WeightSpan], length: int) -> bool:
    """Whether the weight spans cover the positions from 0 to `length` in order, with no gap and no empty span."""
    starts, ends = [span.start for span in spans], [span.end for span in spans]
    return [0, *ends] == [*starts, length] and all(span.start < span.end for span in spans)
