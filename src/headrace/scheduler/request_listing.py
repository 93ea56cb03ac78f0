"""Builds the request listing: the requests in each list, and what each waits for. Changes nothing."""

from collections.abc import Callable
from itertools import islice

from headrace.core.list_kind import Load
from headrace.core.messages import ListRequestsReq
from headrace.core.request import Request
from headrace.core.request_listing import ListContents, ListedRequest, RequestListing
from headrace.scheduler.lists import WaitingList
from headrace.scheduler.request_list import RequestList
from headrace.scheduler.scheduler import Scheduler


def list_requests(scheduler: Scheduler, call: ListRequestsReq) -> RequestListing:
    now, listing = scheduler.clock(), RequestListing()
    for kind, requests in scheduler.request_lists().items():
        selected = list(islice(requests.first_to_last() if call.rid is None else requests.named(call.rid), call.limit))
        waits_for = _obstacle(scheduler, requests)
        listing[kind] = ListContents(len(requests), [_listed(req, waits_for(req), now) for req in selected])
    return listing


def _listed(req: Request, waits_for: str, now: float) -> ListedRequest:
    timeline = req.timeline.until(now)
    return ListedRequest(
        req.serial, waits_for, req.computed, req.cached_tokens, req.output_length, req.num_retractions, timeline
    )


def _obstacle(scheduler: Scheduler, requests: RequestList) -> Callable[[Request], str]:
    """Returns a function that says what a request waits for: its list's `waits_for`, or a more exact cause."""
    if requests.kind.load in (Load.RUNNING, Load.CAPACITY) and (halt := _halt(scheduler)):
        return lambda _: halt
    if requests and isinstance(requests, WaitingList):
        free_batch_slots, other = len(scheduler.kv_cache.free_batch_slots), _queue_obstacle(scheduler)
        return lambda req: "a batch slot" if requests.ahead_of(req) >= free_batch_slots else other
    if (
        requests is scheduler.lists.chunked
        and scheduler.in_flight_steps
        and scheduler.in_flight_steps[-1].plan.encoder_inputs
    ):
        return lambda _: "its images to be encoded"
    return lambda _: requests.kind.waits_for


def _halt(scheduler: Scheduler) -> str | None:
    """Returns what stops all steps from being launched, or None if nothing does."""
    if scheduler.asleep:
        return "the released memory to be resumed"
    if scheduler.paused:
        return "the pause to end"
    return "a change of weights or memory to end" if scheduler.steps_blocked else None


def _queue_obstacle(scheduler: Scheduler) -> str:
    """Returns what the head of the queue waits for, given a free batch slot. The requests behind it wait too."""
    kv_cache, in_flight_steps = scheduler.kv_cache, scheduler.in_flight_steps
    if head := next(scheduler.lists.next_queue().first_to_last(), None):
        hit = kv_cache.match_prefix(head)
        if kv_cache.awaits_checkpoint(head, hit):
            return "a prefix that another request is computing"
        if scheduler.admission.is_delayed(head, hit):
            return "a prefix that is being restored"
        if not scheduler.admission.head_fits():
            return "KV pages or a state slot" if kv_cache.recurrent else "KV pages"
    budget_is_spent = (
        in_flight_steps and in_flight_steps[-1].prefill_tokens >= scheduler.config.limits.chunked_prefill_size
    )
    return "the step's token budget" if budget_is_spent or scheduler.lists.chunked else "the next step"
