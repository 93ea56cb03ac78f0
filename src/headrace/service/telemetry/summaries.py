"""Summarizes one request for the overview, the request log and traces."""

import time
from typing import Literal

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, FinishInfo, FinishReason, Stopped
from headrace.core.request_listing import ListedRequest
from headrace.core.timeline import TimelineEntry
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.telemetry.overview import FinishedRequest, LiveRequest, PathEntry


def live_summary(generation: Generation, sample: Sample, kind: ListKind, listed: ListedRequest) -> LiveRequest:
    assert sample.request is not None
    current = listed.timeline[-1]
    return LiveRequest(
        rid=sample.rid,
        dp_rank=sample.dp_rank,
        priority=generation.priority.given,
        age=_rounded(current.entered_at + current.seconds - generation.arrived_at),
        prompt_tokens=len(sample.prompt_ids),
        cached_tokens=listed.cached_tokens,
        output_tokens=listed.output_tokens,
        retractions=listed.retractions,
        path=_path_entries(listed.timeline, generation.arrived_at),
        list=kind.value,
        seconds_in_list=_rounded(current.seconds),
        waits_for=listed.waits_for,
        computed_tokens=listed.computed,
        max_new_tokens=sample.request.stop.max_new_tokens,
    )


def unsent_summary(
    rid: str, dp_rank: int | None, max_new_tokens: int, arrived_at: float, name: str, waits_for: str
) -> LiveRequest:
    age = _rounded(time.monotonic() - arrived_at)
    return LiveRequest(
        rid=rid,
        dp_rank=dp_rank,
        priority=None,
        age=age,
        prompt_tokens=0,
        cached_tokens=0,
        output_tokens=0,
        retractions=0,
        path=[],
        list=name,
        seconds_in_list=age,
        waits_for=waits_for,
        computed_tokens=0,
        max_new_tokens=max_new_tokens,
    )


def finished_summary(generation: Generation, sample: Sample, finish_info: FinishInfo) -> FinishedRequest:
    reason, arrived_at = finish_info.reason, generation.arrived_at
    return FinishedRequest(
        rid=sample.rid,
        dp_rank=sample.dp_rank,
        priority=generation.priority.given,
        age=_rounded(sample.last_output_at - arrived_at),
        prompt_tokens=len(sample.prompt_ids),
        cached_tokens=sample.cached_tokens,
        output_tokens=sample.completion_tokens,
        retractions=sample.num_retractions,
        path=_path_entries(finish_info.timeline, arrived_at),
        ended_at=time.time() - (time.monotonic() - sample.last_output_at),
        finish_reason=_finish_reason(reason),
        status=reason.status if isinstance(reason, Aborted) else None,
        message=_without_quotes(reason) if isinstance(reason, Aborted) else None,
        first_token_seconds=_rounded(sample.first_token_at - arrived_at) if sample.completion_tokens else None,
        recomputed_tokens=finish_info.recomputed_tokens,
    )


def _path_entries(timeline: list[TimelineEntry], arrived_at: float) -> list[PathEntry]:
    return [
        PathEntry(
            list=entry.kind.value,
            after=_rounded(entry.entered_at - arrived_at),
            seconds=_rounded(entry.seconds),
            times=entry.times,
        )
        for entry in timeline
    ]


def _finish_reason(reason: FinishReason) -> Literal["stop", "length", "abort"]:
    if isinstance(reason, Aborted):
        return "abort"
    return "stop" if isinstance(reason, Stopped) else "length"


def _without_quotes(reason: Aborted) -> str | None:
    """Returns the part of an abort's message that cannot contain the client's text, or None if no part is safe.

    The message of a client error may quote the request anywhere. In a server error, only the text of an exception can
    quote it, and that text follows the first colon.
    """
    if reason.by_constraint or (reason.status is not None and reason.status < 500):
        return None
    return reason.message.partition(": ")[0]


def _rounded(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1e6  # several times faster than `round`
