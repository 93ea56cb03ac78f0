"""Appends sampled tokens to a request, and checks its stop conditions after each token."""

from headrace.core.errors import RequestError, SchemaViolationError
from headrace.core.messages import Aborted, FinishReason, ReachedLength, Stopped
from headrace.core.request import Request


def append_output(req: Request, tokens: list[int], version: str) -> FinishReason | None:
    """Appends tokens up to the first that ends the request. Returns the finish reason, or None if it goes on."""
    stop = req.params.stop
    for token in tokens:
        if version != req.version:
            req.version = version
            req.version_starts.append((version, req.output_length))
        req.tokens.append(token)
        if token in stop.token_ids:
            return _refusal_to_stop(req, token) or Stopped(token)
        if (req.stop_matcher or req.constraint) and (reason := _advance_matchers(req, token)):
            return reason
        if len(req.tokens) == req.max_length:
            break
    return ReachedLength(stop.max_new_tokens) if len(req.tokens) == req.max_length else None


def _refusal_to_stop(req: Request, token: int) -> Aborted | None:
    """Feeds a stop token to the grammar, because a number at the end of the output is complete only now."""
    try:
        if req.constraint:
            req.constraint.advance(token)
    except Exception as error:
        return text_failure(error)
    return None


def _advance_matchers(req: Request, token: int) -> FinishReason | None:
    """Feeds a token to the request's stop matcher and grammar. Returns a finish reason if either ends it."""
    try:
        match = req.stop_matcher.feed(token) if req.stop_matcher else None
        if match and req.output_length >= req.params.stop.min_new_tokens:
            return Stopped(match)
        if req.constraint:
            if req.constraint.advance(token):
                return Stopped(token)
            if len(req.tokens) == req.max_length:
                return None  # no token follows, so no mask is needed, and none can fail
            if req.ask_for_mask:
                req.ask_for_mask(req)
            else:
                req.allowed = req.constraint.mask()
    except Exception as error:  # the fault is in this request's own matcher, so the others can go on
        return text_failure(error)
    return None


def text_failure(error: BaseException) -> Aborted:
    """Returns the finish reason of a request whose stop matcher or grammar has raised."""
    if isinstance(error, RequestError):
        violates_schema = isinstance(error, SchemaViolationError)
        return Aborted(
            error.message, error.status, by_constraint=True, parts=error.parts, violates_schema=violates_schema
        )
    return Aborted(f"Following the answer's text failed: {error!r}", 500)
