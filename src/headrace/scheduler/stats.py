"""Running totals and rates, for the snapshot."""

import math
from typing import Final

from headrace.core.messages import DraftCounts, RestoredPrefix, TransferStats
from headrace.core.request import Request
from headrace.core.snapshot import Totals

RATE_WINDOW_SECONDS: Final = 2.0


class SchedulerStats:
    """Counts what the scheduler and its plugins report. Each method is named after the event that it records.

    The generation rate is a ratio of two sums, tokens and step seconds, which both decay exponentially with the time
    constant `RATE_WINDOW_SECONDS`.
    """

    def __init__(self) -> None:
        self.totals = Totals()
        self._recent_tokens = 0.0
        self._recent_seconds = 0.0
        self._latest_end = -math.inf
        self._step_prompt_tokens = 0
        self._step_cached_tokens = 0
        self._plugin_tokens = 0
        self.recent_cache_hit_rate = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self._recent_tokens / self._recent_seconds if self._recent_seconds else 0.0

    def received(self, req: Request) -> None:
        self.totals.received_requests += 1
        self.totals.received_tokens += req.prompt_length

    def first_admitted(self, req: Request) -> None:
        self.totals.admitted_prompt_tokens += req.prompt_length
        self.totals.cached_prompt_tokens += req.cached_tokens
        self._step_prompt_tokens += req.prompt_length
        self._step_cached_tokens += req.cached_tokens
        self.recent_cache_hit_rate = self._step_cached_tokens / self._step_prompt_tokens

    def restored(self, req: Request, restored: RestoredPrefix) -> None:
        self.totals.cached_prompt_tokens += req.computed - req.cached_tokens
        req.cached_tokens, req.restored = req.computed, restored
        self.recent_cache_hit_rate = req.cached_tokens / req.prompt_length

    def retracted(self, req: Request) -> None:
        self.totals.retractions += 1
        self.totals.retracted_input_tokens += req.prompt_length
        self.totals.retracted_output_tokens += req.output_length

    def verified(self, req: Request, proposed: int, accepted: int) -> None:
        counts = req.drafts = req.drafts or DraftCounts()
        counts.steps += 1
        counts.proposed += proposed
        counts.accepted += accepted
        self.totals.verify_steps += 1
        self.totals.proposed_drafts += proposed
        self.totals.accepted_drafts += accepted

    def transferred(self, transferred: TransferStats, tokens: int) -> None:
        self.totals.transfers += 1
        self.totals.transfer_bytes += transferred.nbytes
        self.totals.transfer_seconds += transferred.seconds
        self.totals.generated_tokens += tokens

    def generated(self, tokens: int) -> None:
        """Counts tokens that a plugin generated in the step that is being committed."""
        self._plugin_tokens += tokens

    def step_launched(self) -> None:
        self._step_prompt_tokens = self._step_cached_tokens = 0

    def step_ended(self, launched_at: float, now: float, prefill_tokens: int, generated_tokens: int) -> None:
        generated_tokens, self._plugin_tokens = generated_tokens + self._plugin_tokens, 0
        # With overlapped steps, a step starts to run only when the previous step ends, which may be after its own
        # launch.
        seconds = now - max(launched_at, self._latest_end)
        decay = math.exp((self._latest_end - now) / RATE_WINDOW_SECONDS)
        self._latest_end = now
        self._recent_tokens = self._recent_tokens * decay + generated_tokens
        self._recent_seconds = self._recent_seconds * decay + seconds
        self.totals.generated_tokens += generated_tokens
        if prefill_tokens:
            self.totals.prefill_tokens += prefill_tokens
            self.totals.prefill_steps += 1
            self.totals.prefill_seconds += seconds
