"""Collects the outputs for clients. Every request leaves the scheduler through `Outbox.finish`."""

from collections.abc import Callable

from headrace.core.messages import FinishInfo, FinishReason, RequestOutput, Timings, WeightSpan
from headrace.core.request import Request

Clock = Callable[[], float]


class Outbox:
    """Holds the acceptances and outputs that the service has not been sent yet.

    The scheduler adds to it while it holds the engine's lock. `EngineLoop` calls `drain` before it lets go of that
    lock, and delivers the contents in one `EngineUpdate`.
    """

    def __init__(self, clock: Clock, weight_version: str, on_end: Callable[[Request, FinishReason], None]) -> None:
        self.weight_version = weight_version  # the current weight version, which the next step will use
        self.clock = clock
        self._accepted: list[int] = []
        self._outputs: list[RequestOutput] = []
        self._on_end = on_end

    def accept(self, req: Request) -> None:
        self._accepted.append(req.serial)

    def report(self, req: Request) -> RequestOutput:
        """Queues an output with the tokens that the client has not seen, and returns it."""
        params, tokens = req.params, req.tokens
        version = self.weight_version if req.version is None else req.version
        output = RequestOutput(req.serial, tokens[req.reported :], version, req.cached_tokens, req.num_retractions)
        if req.restored:
            output.restored = req.restored
        if params.logprobs is not None:
            output.logprobs, req.logprobs = req.logprobs or [], []
            is_first = req.reported == req.prompt_length and req.withheld is None
            if is_first and params.logprobs.prompt_start is not None:
                output.prompt_logprobs = req.prompt_logprobs or []
        req.reported = len(tokens)
        req.next_report = req.reported + params.stream_interval if params.stream_interval else req.max_length
        self._outputs.append(output)
        return output

    def withhold(self, req: Request, reason: FinishReason) -> None:
        """Reports a finished request's last tokens, but holds its final output back until a `ReleaseReplyReq`."""
        output = self.report(req)
        req.withheld = output.withheld = self._finish_info(req, reason)

    def finish(self, req: Request, reason: FinishReason) -> None:
        """Queues the final output of a request that has left its list and released its KV."""
        assert req.owner is None and req.allocation is None, "a request must own nothing when it ends"
        output = self.report(req)
        output.finish_info, output.embedding = self._finish_info(req, reason), req.embedding
        self._on_end(req, reason)

    def drain(self) -> tuple[list[int], list[RequestOutput]]:
        """Empties the outbox. Returns the serials of the newly accepted requests, and the outputs."""
        accepted, outputs = self._accepted, self._outputs
        self._accepted, self._outputs = [], []
        return accepted, outputs

    def _finish_info(self, req: Request, reason: FinishReason) -> FinishInfo:
        starts = req.version_starts or [(self.weight_version, 0)]
        ends = [*(start for _, start in starts[1:]), req.output_length]
        spans = [WeightSpan(version, start, end) for (version, start), end in zip(starts, ends, strict=True)]
        now = self.clock()
        timings = req.withheld.timings if req.withheld else self._timings(req, now)
        timeline, recomputed = req.timeline.until(now), max(req.matched_tokens - req.cached_tokens, 0)
        return FinishInfo(reason, spans, timings, req.prefill_spans, req.drafts, req.transferred, timeline, recomputed)

    def _timings(self, req: Request, now: float) -> Timings:
        admitted = now if req.admitted_at is None else req.admitted_at
        first_token = now if req.first_token_at is None else req.first_token_at
        return Timings(admitted - req.arrived_at, first_token - admitted, now - first_token)
