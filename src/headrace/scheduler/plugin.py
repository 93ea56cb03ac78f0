"""The hooks through which a feature takes part in scheduling."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct

from headrace.core.messages import Aborted, AbortReq, Bootstrap, FinishReason
from headrace.core.request import Request
from headrace.core.sampling import TokenLogprob
from headrace.core.step import ScheduledRequest, StepPlan, StepResult, StepRunner
from headrace.scheduler.request_list import RequestList

Start = Callable[[Callable[[], None]], object]  # does the work on another thread


class FirstToken(Struct):
    """The result of a prompt's last prefill chunk: one token, or none if the request generates none."""

    tokens: list[int]
    logprobs: list[TokenLogprob]
    version: str


class Plugin:
    """Each hook does nothing until it is overridden. Plugins are called in the order of `Scheduler.plugins`.

    Every hook but `start` and `stop` runs under the scheduler's lock, and only those two and `close` may do I/O. A
    request that a plugin has moved to a list of its own stays there until the plugin moves it on, unless it is aborted
    or retracted.
    """

    # The engine's lifecycle

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        """Returns the runner to use for every plan, which may wrap `runner`.

        `wake` calls `advance` in the caller's thread, which must hold no lock.
        """
        return runner

    def advance(self) -> None:
        """Handles outside events. Called on `wake`, even in the middle of a step, and before each plan."""

    def stop(self) -> None:
        """Called when the engine stops, though a step may still run. Any thread may call this, more than once."""

    def close(self) -> None:
        """Called after the last step."""

    # A step. `serials` has the serial of each request in `plan.scheduled_reqs`.

    def planning(self) -> None:
        """Called before each plan, even if the scheduler is halted. Requests may still be moved and retracted."""

    def chunk_size(self, req: Request, max_tokens: int, plan: StepPlan) -> int:
        """Returns the size of the next prefill chunk, up to `max_tokens`.

        0 makes `req` and every request behind it wait for the next step.
        """
        return max_tokens

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """Called once the scheduler has added its requests. A plugin may add more. An empty plan is dropped."""

    def committing(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        """Called while the step's pages are all still held. The scheduler then commits only its own lists."""

    def decoded(self, req: Request, scheduled_req: ScheduledRequest, added: int) -> None:
        """Called when a decoding request has gained `added` tokens, before it may finish. The only per-token hook."""

    # A request's way through the lists. Once a plugin takes a request, later plugins are not asked.

    def continues(self, req: Request) -> bool:
        """Returns True if `req` continues an accepted call, which exempts it from the queue's limit and timeout."""
        return False

    def queue_for(self, req: Request, queue: RequestList) -> RequestList:
        """Returns the list where a new request waits once its grammar is ready. `queue` is the choice so far."""
        return queue

    def expecting(self, number: int, bootstraps: list[Bootstrap]) -> None:
        """Called when the service starts to prepare disaggregated requests, and with no `bootstraps` when done."""

    def arrived(self, req: Request) -> None:
        """Called when a request has joined its first list."""

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """Called when a request was answered without joining a list."""

    def delays(self, req: Request, page: int) -> bool:
        """Returns True to delay the admission of `req` and all behind it. Its prefix cache hit ends at `page`."""
        return False

    def takes_admitted(self, req: Request) -> bool:
        """Called when `req` has a batch slot and KV pages. Returns True if the plugin moved it out of `chunked`."""
        return False

    def returns_prompt(self) -> Request | None:
        """May move a taken request back to the empty `chunked` list, ahead of the queue. Returns that request."""
        return None

    def takes_planned(self, req: Request) -> bool:
        """Called when a prefill chunk is planned.

        Returns True if the plugin moved `req` out of `chunked`. The plugin must then commit that chunk itself.
        """
        return False

    def chunk_computed(self, req: Request) -> None:
        """Called when a prefill chunk other than the last has been committed."""

    def takes_computed(self, req: Request, first_token: FirstToken) -> bool:
        """Called when prefill is complete.

        Returns True if the plugin moved `req` out of `prefill_launched`. The plugin then handles `first_token`.
        """
        return False

    def list_for_decoder(self, req: Request, requests: RequestList) -> RequestList:
        """Called when no plugin took a prefilled request.

        Returns the list in which it gets its first token, and may finish. `requests` is the choice so far.
        """
        return requests

    def retracting(self, req: Request, queue: RequestList) -> RequestList:
        """Called before a request is retracted. Returns the list that it goes to. `queue` is the choice so far."""
        return queue

    def ended(self, req: Request, reason: FinishReason) -> None:
        """Called after a request's final output. An abort may be iterating the lists, so move others in `advance`."""

    def aborted(self, abort_req: AbortReq) -> None:
        """Called after an abort has ended all the requests that it matches, even if there were none."""

    def flushed(self) -> None:
        """Called after a flush of the prefix cache. If the scheduler is halted, requests without KV may remain."""

    def retract_all(self) -> None:
        """Called when a pause retracts everything. The plugin must also free the KV of its unretractable lists."""

    def kv_outdated(self) -> None:
        """Called after a weight update or a failed step. No prefill may start from KV that was computed earlier."""


P = TypeVar("P", bound=Plugin)


def find_plugin(plugins: Iterable[Plugin], kind: type[P]) -> P | None:
    return next((plugin for plugin in plugins if isinstance(plugin, kind)), None)
