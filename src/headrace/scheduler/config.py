"""The settings that scheduling depends on."""

from typing import Literal

from msgspec import Struct

from headrace.core.chat_markers import NO_MARKERS, ChatMarkers
from headrace.core.info import Limits

Policy = Literal["fcfs", "lpm", "lof"]


class SchedulerConfig(Struct, frozen=True):
    limits: Limits
    weight_version: str = "default"
    prefix_cache: bool = True
    prefill_spans: bool = False  # whether to report the weight versions that computed each prompt
    max_draft_tokens: int = 0  # the maximum number of draft tokens for one request in one step
    whole_prompts: bool = False  # whether chunked prefill is off; every prompt must then fit a step's token budget
    policy: Policy = "fcfs"
    # A waiting request preempts a running one if its priority is higher by more than this. None turns preemption by
    # priority off.
    preemption_threshold: int | None = None
    max_queued_requests: int | None = None
    waiting_timeout: float | None = None  # seconds from arrival to first admission
    running_timeout: float | None = None  # seconds from first admission to the last token
    chat_markers: ChatMarkers = NO_MARKERS  # where a model with recurrent state checkpoints it
