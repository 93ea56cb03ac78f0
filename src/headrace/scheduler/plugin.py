"""The one way in which a system takes part in scheduling."""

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
    """What a prompt's last chunk gave: one token, or none if none was asked for."""

    tokens: list[int]
    logprobs: list[TokenLogprob]
    version: str


class Plugin:
    """Each hook does nothing until it is overridden. Plugins are asked in the order of `Scheduler.plugins`.

    All but `start` and `stop` run under the scheduler's lock, and all but those and `close` do no I/O.
    A request that a plugin has moved to a list of its own stays there until the plugin moves it on, unless it is
    aborted or retracted.
    """

    # The engine's life

    def start(self, runner: StepRunner, wake: Callable[[], None]) -> StepRunner:
        """Returns the runner for every plan. `wake` calls `advance` in the caller's thread, which must hold no lock."""
        return runner

    def advance(self) -> None:
        """Act on what has happened outside, in the middle of a step too. Also called before each plan."""

    def stop(self) -> None:
        """The engine has stopped, though a step may still run. Any thread may call this, and more than once."""

    def close(self) -> None:
        """After the last step."""

    # A step. `serials` has each segment's request.

    def planning(self) -> None:
        """Nothing is planned yet, so requests may still be moved and retracted. The scheduler may be halted."""

    def chunk_size(self, req: Request, most: int, plan: StepPlan) -> int:
        """How many tokens of its prompt this step may compute. With 0, it and all behind it wait for the next."""
        return most

    def planned(self, plan: StepPlan, serials: list[int]) -> None:
        """The scheduler has added its segments, and a plugin may add more. A plan that stays empty is dropped."""

    def committing(self, plan: StepPlan, serials: list[int], result: StepResult) -> None:
        """The step's pages are all still held. The scheduler then commits the requests in its own lists only."""

    def decoded(self, req: Request, scheduled_req: ScheduledRequest, added: int) -> None:
        """A decoder has got `added` tokens, and has not yet ended. The only hook that costs time for each token."""

    # A request's way through the lists. The first plugin that takes a request hides it from the rest.

    def continues(self, req: Request) -> bool:
        """True if it goes on with a call that was let in. It then faces no queue limit and no waiting timeout."""
        return False

    def queue_for(self, req: Request, queue: RequestList) -> RequestList:
        """Where a new request waits, once it has its grammar. `queue` is the choice so far."""
        return queue

    def expecting(self, number: int, bootstraps: list[Bootstrap]) -> None:
        """The service is preparing requests that have twins. With no `bootstraps`, those of `number` are done."""

    def arrived(self, req: Request) -> None:
        """It has joined its first list."""

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """A request was answered without joining a list."""

    def delays(self, req: Request, page: int) -> bool:
        """Its turn has come, and its prefix hit ends at `page`. True if it and all behind it are to wait."""
        return False

    def takes_admitted(self, req: Request) -> bool:
        """It has a row and KV. True if it was moved out of the chunked list."""
        return False

    def returns_prompt(self) -> Request | None:
        """Move one that was taken back to the chunked list, which is empty. It goes ahead of the queue."""
        return None

    def takes_planned(self, req: Request) -> bool:
        """A chunk of it is planned. True if it was moved out of the chunked list, and that segment is the plugin's."""
        return False

    def chunk_computed(self, req: Request) -> None:
        """More of its prompt is to come."""

    def takes_computed(self, req: Request, draw: FirstToken) -> bool:
        """Its prompt is computed. True if it was moved out of `prefill_launched`, and `draw` is then the plugin's."""
        return False

    def list_for_decoder(self, req: Request, requests: RequestList) -> RequestList:
        """Nobody took it. Says where it gets its first token, and may end. `requests` is the choice so far."""
        return requests

    def retracting(self, req: Request, queue: RequestList) -> RequestList:
        """It is about to lose its KV. Says where it goes, and `queue` is the choice so far."""
        return queue

    def ended(self, req: Request, reason: FinishReason) -> None:
        """It has its final reply. An abort may be going through the lists, so others are to move in `advance`."""

    def aborted(self, order: AbortReq) -> None:
        """All that `order` names have ended, if there were any."""

    def flushed(self) -> None:
        """The prefix cache was emptied on request. If the scheduler is halted, requests without KV may be left."""

    def retract_all(self) -> None:
        """A pause wants all KV back, that of the lists that are not `retractable` too."""

    def kv_outdated(self) -> None:
        """The weights have changed, or a step has failed. No prompt may start from KV that is older."""


P = TypeVar("P", bound=Plugin)


def find_plugin(plugins: Iterable[Plugin], kind: type[P]) -> P | None:
    return next((plugin for plugin in plugins if isinstance(plugin, kind)), None)
