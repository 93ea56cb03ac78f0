"""The roles through which a feature takes part in scheduling.

A plugin inherits from each role that it plays, and overrides the hooks that it needs. A hook that is not overridden
does nothing. Plugins of one role are called in the order that `engine/plugins.py` gives.

Every hook but `start` and `stop` runs under the scheduler's lock. Only `start`, `stop` and `close` may do I/O.

A plugin *takes* a request by moving it to a request list of the plugin's own. The request stays there until the plugin
moves it on, unless it is aborted or retracted. `chunked` and `prefill_launched` are two of the scheduler's own lists,
which `Scheduler` describes. The scheduler is *halted* while it is paused or its memory is released.

Wherever a hook has a `serials` parameter, it holds the serial of each request in `plan.scheduled_reqs`.
"""

from collections.abc import Callable
from typing import ClassVar

from msgspec import Struct

from headrace.core.messages import Aborted, AbortReq, Bootstrap, FinishReason
from headrace.core.request import Request
from headrace.core.sampling import TokenLogprob
from headrace.core.step import ScheduledRequest, StepPlan, StepResult, StepRunner
from headrace.scheduler.request_list import RequestList

Start = Callable[[Callable[[], None]], object]  # a function that runs its argument on another thread


class FirstToken(Struct):
    """The result of a prompt's last prefill chunk: one token, or none if the request generates none."""

    tokens: list[int]
    logprobs: list[TokenLogprob]
    version: str


class Lifecycle:
    """Starts and stops with the engine, and handles events from outside the step loop."""

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        """Called before the first step. Returns the runner to use for every plan, which may wrap `runner`.

        A plugin's own threads call `wake` when they have news. It takes the scheduler's lock and runs every plugin's
        `advance` in the calling thread, so the caller must hold no lock.
        """
        return runner

    def advance(self) -> None:
        """Called before each plan, and on `wake`, even in the middle of a step. May move and finish requests."""

    def stop(self) -> None:
        """Called when the engine stops, though a step may still run. Any thread may call this, more than once."""

    def close(self) -> None:
        """Called after the last step, to release threads and files."""


class RequestObserver:
    """Follows every request, and may set its fields. An observer has no request list of its own."""

    def on_arrival(self, req: Request) -> None:
        """Called when a request has joined its first list.

        The hook may abort the request. The observers after this one then get no `on_arrival` for it.
        """

    def on_prefill_done(self, req: Request) -> None:
        """Called when the last prefill chunk is committed, before a KV connector may take the request."""

    def on_retract(self, req: Request) -> None:
        """Called just before a retraction frees the request's KV, and after the KV connectors chose its queue."""

    def on_finish(self, req: Request, reason: FinishReason) -> None:
        """Called after a request's final output. Must move no request, because an abort may be iterating the lists."""


class StepObserver:
    """Follows every step, and may annotate its plan. Only the decode strategy adds requests to a plan."""

    def before_plan(self) -> None:
        """Called before each plan, even while the scheduler is halted. May move, retract and finish requests."""

    def after_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Called once the plan has all its requests and draft slots. A plan that stays empty is not launched."""

    def before_commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        """Called when a step has succeeded, while all its pages are still held. Must move no request."""


class ChunkLimit:
    """Shortens or delays prefill chunks."""

    def limit_chunk(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        """Called before each prefill chunk is planned. Returns its size, up to `max_tokens`.

        0 makes `req` and every request behind it wait for the next step. The hook may add to `plan` the work that the
        request is waiting for.
        """
        return max_tokens


class QueueGate:
    """Keeps new requests out of the waiting queue, in a list of its own, until another request is ready or done."""

    def is_continuation(self, req: Request) -> bool:
        """Returns True if `req` continues an API call that was accepted earlier, such as a later page group.

        Such a request is exempt from `--max-queued-requests` and from the waiting timeout.
        """
        return False

    def arrival_queue(self, req: Request, queue: RequestList) -> RequestList:
        """Returns the list in which a new request waits once its grammar, if any, has compiled.

        `queue` is the list that the scheduler or an earlier gate has chosen.
        """
        return queue

    def on_expected(self, number: int, bootstraps: list[Bootstrap]) -> None:
        """Called when the service starts to prepare disaggregated requests, which have these `bootstraps`.

        A second call with the same `number` and an empty list withdraws the announcement.
        """

    def on_refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """Called when a request was answered without joining a list."""

    def on_abort(self, abort_req: AbortReq) -> None:
        """Called after an abort has ended all the requests that it matches, even if there were none."""

    def on_flush(self) -> None:
        """Called after a flush of the prefix cache. Gated requests may remain if the scheduler is halted."""


class KvConnector:
    """Moves KV between the cache and somewhere else, and holds a request in a list of its own while that goes on.

    Once a connector takes a request, later connectors are not asked.
    """

    def delays_admission(self, req: Request, hit_pages: int) -> bool:
        """Returns True to keep `req`, and every request behind it in the queue, from being admitted for now.

        `hit_pages` is the length of the request's prefix cache hit, in pages.
        """
        return False

    def take_admitted(self, req: Request) -> bool:
        """Called when `req` has a batch slot and KV pages. Returns True if the connector moved it out of `chunked`."""
        return False

    def resume_prefill(self) -> Request | None:
        """Called before each admission, while `chunked` is empty.

        The connector may move a request that it took earlier back to `chunked`, and return it to be prefilled.
        """
        return None

    def on_chunk_computed(self, req: Request) -> None:
        """Called when a prefill chunk other than the last has been committed, so that its KV can be read."""

    def take_prefilled(self, req: Request, first_token: FirstToken) -> bool:
        """Called when prefill is complete. Returns True if the connector moved `req` out of `prefill_launched`.

        The connector then handles `first_token`.
        """
        return False

    def decode_list(self, req: Request, requests: RequestList) -> RequestList:
        """Called when no connector took a prefilled request.

        Returns the list that the request moves to. The scheduler then appends the request's first token, which may
        finish it. `requests` is the list that the scheduler or an earlier connector has chosen.
        """
        return requests

    def retraction_queue(self, req: Request, queue: RequestList) -> RequestList:
        """Called before a request is retracted. Returns the list in which the request will wait.

        `queue` is the list that the scheduler or an earlier connector has chosen.
        """
        return queue

    def retract_all(self) -> None:
        """Called when a pause retracts every request.

        The scheduler does not retract from a list whose `ListKind.retractable` is False, so the connector must free the
        KV of the requests in such a list itself.
        """

    def on_kv_outdated(self) -> None:
        """Called after a weight update or a failed step. No prefill may start from KV that was computed earlier."""


class DecodeStrategy:
    """Decides how a request generates tokens after its prompt. A scheduler has exactly one.

    The scheduler itself gives one token a step to each request in its decoding list. A strategy either adds draft
    tokens to those, or takes requests into a list of its own, whose steps it then plans and commits.
    """

    uses_draft_tokens: ClassVar[bool] = False  # whether to call `commit_drafts`

    def allocate(self) -> None:
        """Called first in each plan, even while halted. Allocates KV for the strategy's own list, and may retract."""

    def take_request(self, req: Request) -> bool:
        """Called when `req` is admitted, and after each of its prefill chunks is planned.

        Returns True if the strategy moved it out of `chunked`. The strategy must then commit any such chunk itself.
        """
        return False

    def extend_plan(self, plan: StepPlan, serials: list[int]) -> None:
        """Called after the scheduler's own decodes and prefill chunks are planned. May add requests or draft slots."""

    def commit(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        """Called before the scheduler commits its own lists. Commits the requests in the strategy's list."""

    def commit_drafts(self, req: Request, scheduled_req: ScheduledRequest, added: int) -> None:
        """Called when a decoding request has gained `added` tokens, and before it may finish.

        This is the only hook that runs for every request in every step, so it must be quick.
        """


class PlainDecoding(DecodeStrategy):
    """One token for each request and step, which needs nothing beyond what the scheduler does."""


Plugin = Lifecycle | RequestObserver | StepObserver | ChunkLimit | QueueGate | KvConnector | DecodeStrategy
