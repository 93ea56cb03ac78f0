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
        if req.stop_matcher or req.constraint:
            try:
                reason = _advance_matchers(req, token)
            except Exception as error:  # the fault is in this request's own matcher, so the others can go on
                return text_failure(error)
            if reason or req.pending_finish:
                return reason
        elif token in stop.token_ids:
            return Stopped(token)
        if len(req.tokens) == req.max_length:
            break
    return ReachedLength(stop.max_new_tokens) if len(req.tokens) == req.max_length else None


def _advance_matchers(req: Request, token: int) -> FinishReason | None:
    """Feeds a token to the request's stop matcher and grammar. Returns a finish reason if the request ends now."""
    stop, constraint = req.params.stop, req.constraint
    reason: FinishReason | None = None
    if token in stop.token_ids:
        reason = Stopped(token)
    elif req.stop_matcher and (match := req.stop_matcher.feed(token)) and req.output_length >= stop.min_new_tokens:
        reason = Stopped(match)
    if constraint is None:
        return reason
    if constraint.advance(token):
        return reason or Stopped(token)
    if reason is None and len(req.tokens) == req.max_length:
        reason = ReachedLength(stop.max_new_tokens)
    if reason and not constraint.needs_check():
        return reason  # no token follows, so no mask is needed, and none can fail
    if req.ask_for_mask is None:
        req.allowed = constraint.mask()
        return reason
    req.ask_for_mask(req)
    if reason:
        # The last token is reported only with the finish reason, which says what to trim from the text.
        req.pending_finish, req.next_report = reason, req.max_length + 1
    return None


def text_failure(error: BaseException) -> Aborted:
    """Returns the finish reason of a request whose stop matcher or grammar has raised."""
    if isinstance(error, RequestError):
        violates_schema = isinstance(error, SchemaViolationError)
        return Aborted(
            error.message, error.status, by_constraint=True, parts=error.parts, violates_schema=violates_schema
        )
    return Aborted(f"Following the answer's text failed: {error!r}", 500)
