"""The points at which a server that does only part of each request departs from one that does it all."""

from collections.abc import Callable

from msgspec import Struct

from headrace.core.messages import Aborted, Bootstrap, WeightSpan
from headrace.core.request import Request
from headrace.core.sampling import TokenLogprob
from headrace.scheduler.lists import Lists
from headrace.scheduler.request_list import RequestList


class Draw(Struct):
    """What a prompt's last chunk gave: one token, or none if none was asked for."""

    tokens: list[int]
    logprobs: list[TokenLogprob]
    version: str
    prefill_spans: list[WeightSpan] | None


class Role:
    """Does the whole of each request. All but `start` and `close` run under the scheduler's lock."""

    def __init__(self, lists: Lists) -> None:
        self._lists = lists

    def start(self, wake: Callable[[], None]) -> None:
        """`wake` calls `advance` in the caller's thread, so it must not be called under the scheduler's lock."""

    def close(self) -> None:
        """The engine has stopped. Any thread may call this, and more than once."""

    def advance(self) -> None:
        """Act on what has happened outside. Also called before each plan, so it must be quick."""

    def arrange(self) -> None:
        """A step is about to be planned."""

    def arrived(self, req: Request) -> None:
        """It has joined its first list."""

    def refused(self, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        """A request was answered without joining a list."""

    def queue_for(self, req: Request) -> RequestList:
        """Where a new request waits, once it has its grammar."""
        return self._lists.waiting

    def takes_admitted(self, req: Request) -> bool:
        """It has a row and KV. True if it was moved on, and no step is to compute its prompt."""
        return False

    def chunk_computed(self, req: Request) -> None:
        """More of its prompt is to come."""

    def takes_draw(self, req: Request, draw: Draw) -> bool:
        """Its prompt is computed. True if it was moved on, and is not to decode."""
        return False

    def retracting(self, req: Request) -> RequestList:
        """It is about to lose its KV. Says where it goes."""
        return self._lists.waiting

    def retract_all(self) -> None:
        """Take the KV from the requests that hold some without running."""
