"""The settings that scheduling depends on."""

from typing import Literal

from msgspec import Struct

from headrace.core.info import Limits

Policy = Literal["fcfs", "lpm", "lof"]


class SchedulerConfig(Struct, frozen=True):
    limits: Limits
    weight_version: str = "default"
    prefix_cache: bool = True
    prefill_spans: bool = False  # report which versions computed each prompt
    max_draft_tokens: int = 0  # for one request in one step
    whole_prompts: bool = False  # disables chunked prefill; every prompt fits a step's token budget
    policy: Policy = "fcfs"
    preemption_threshold: int | None = None  # None never preempts
    max_queued_requests: int | None = None
    waiting_timeout: float | None = None  # seconds from arrival to first admission
    running_timeout: float | None = None  # seconds from first admission to the last token
