"""Lends decoders the KV slots for guesses, one step at a time."""

from headrace.cache.kv_cache import KvCache
from headrace.core.request import Request
from headrace.core.step import PAGE_TOKENS, Opening, Segment, StepPlan, pages_for
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.memory import lease_of
from headrace.scheduler.meter import Meter


class Openings:
    """Guesses get only what a finished plan leaves, and hold nothing by the next, so they displace nobody.

    The runner keeps one step in flight.
    """

    def __init__(self, config: SchedulerConfig, cache: KvCache, meter: Meter) -> None:
        self._most_guesses = config.most_guesses
        self._step_tokens = config.limits.chunked_prefill_size + config.limits.max_running_requests
        self._cache = cache
        self._meter = meter

    def offer(self, plan: StepPlan, decoders: list[Request]) -> None:
        """The decoders' segments are the plan's first."""
        plan.spare_tokens = self._step_tokens - sum(len(segment.tokens) for segment in plan.segments)
        most = min(self._most_guesses, plan.spare_tokens)
        plan.openings = [self._open(req, segment, most) for req, segment in zip(decoders, plan.segments, strict=False)]

    def close(self, req: Request, segment: Segment, added: int) -> None:
        """Keep the KV of the guesses that became tokens, and no more."""
        accepted = max(added - 1, 0)
        req.computed = req.scheduled = req.computed + accepted
        self._cache.shrink(lease_of(req), pages_for(req.computed))
        self._meter.verified(req, len(segment.guesses), accepted)

    def _open(self, req: Request, segment: Segment, most: int) -> Opening:
        lease = lease_of(req)
        end = min(req.scheduled + most, req.max_length - 1)  # an answer's last token is never computed
        while len(lease.pages) * PAGE_TOKENS < end and self._cache.available:
            self._cache.grow(lease)
        room = min(end, len(lease.pages) * PAGE_TOKENS) - req.scheduled
        scope = lease.serial if lease.namespace is None else (lease.epoch, lease.namespace)
        return Opening(segment, room, req.spec, req.tokens, req.constraint, scope)
