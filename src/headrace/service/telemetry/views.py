"""Words one request for the overview, the request log and traces."""

import time
from typing import Literal

from headrace.core.list_kind import ListKind
from headrace.core.messages import Aborted, FinishInfo, FinishReason, Stopped
from headrace.core.request_listing import ListedRequest
from headrace.core.timeline import TimelineEntry
from headrace.service.outputs.generation import Generation
from headrace.service.outputs.sample import Sample
from headrace.service.telemetry.overview import FinishedRequest, ListVisit, LiveRequest


def live_view(generation: Generation, choice: Sample, kind: ListKind, member: ListedRequest) -> LiveRequest:
    assert choice.request is not None
    current = member.path[-1]
    return LiveRequest(
        rid=choice.rid,
        dp_rank=choice.dp_rank,
        priority=generation.priority.given,
        age=_rounded(current.entered_at + current.seconds - generation.arrived_at),
        prompt_tokens=len(choice.prompt_ids),
        cached_tokens=member.cached_tokens,
        output_tokens=member.output_tokens,
        retractions=member.retractions,
        path=_stays(member.path, generation.arrived_at),
        list=kind.value,
        seconds_in_list=_rounded(current.seconds),
        waits_for=member.waits_for,
        computed_tokens=member.computed,
        max_new_tokens=choice.request.stop.max_new_tokens,
    )


def unsent_view(generation: Generation, choice: Sample, name: str, waits_for: str) -> LiveRequest:
    age = _rounded(time.monotonic() - generation.arrived_at)
    return LiveRequest(
        rid=choice.rid,
        dp_rank=choice.dp_rank,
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
        max_new_tokens=choice.sampling.stop.max_new_tokens,
    )


def finished_view(generation: Generation, choice: Sample, ending: FinishInfo) -> FinishedRequest:
    reason, arrived_at = ending.reason, generation.arrived_at
    return FinishedRequest(
        rid=choice.rid,
        dp_rank=choice.dp_rank,
        priority=generation.priority.given,
        age=_rounded(choice.last_output_at - arrived_at),
        prompt_tokens=len(choice.prompt_ids),
        cached_tokens=choice.cached_tokens,
        output_tokens=choice.completion_tokens,
        retractions=choice.num_retractions,
        path=_stays(ending.path, arrived_at),
        ended_at=time.time() - (time.monotonic() - choice.last_output_at),
        finish_reason=_finish_reason(reason),
        status=reason.status if isinstance(reason, Aborted) else None,
        message=_without_quotes(reason) if isinstance(reason, Aborted) else None,
        first_token_seconds=_rounded(choice.first_token_at - arrived_at) if choice.completion_tokens else None,
    )


def _stays(path: list[TimelineEntry], arrived_at: float) -> list[ListVisit]:
    return [
        ListVisit(
            list=visit.kind.value,
            after=_rounded(visit.entered_at - arrived_at),
            seconds=_rounded(visit.seconds),
            times=visit.times,
        )
        for visit in path
    ]


def _finish_reason(reason: FinishReason) -> Literal["stop", "length", "abort"]:
    if isinstance(reason, Aborted):
        return "abort"
    return "stop" if isinstance(reason, Stopped) else "length"


def _without_quotes(reason: Aborted) -> str | None:
    """A fault of the request may quote it anywhere. Any other has the text of an exception after its colon."""
    if reason.by_constraint or (reason.status is not None and reason.status < 500):
        return None
    return reason.message.partition(": ")[0]


def _rounded(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1e6  # several times as quick as `round`
