"""Keeps API calls with many samples or prompts from starving the others.

Three rules apply, and only among requests of the same priority:

1. The queue is a round robin. A call's requests are divided into *turns*, and each round has one turn of each call.
2. A call that holds more batch slots than all the others together must let their requests overtake its own in the
   queue. It also gives up batch slots to them by preemption.
3. If the large calls together hold more batch slots than all the others, they must do the same for small calls.

A call is *small* if it has up to `TURN_REQUESTS` live requests, and *large* if it has more than `TURN_SAMPLES`.

Small calls are served in order of arrival, and a large call that is alone gets the whole server.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Final

from headrace.core.request import FairnessTurn, Request
from headrace.scheduler.lists import WaitingList

# Once a turn has this many requests, the API call's next prompt starts a new turn. This is also the number of batch
# slots that an API call may always keep.
TURN_REQUESTS: Final = 8
# Up to this many samples of one prompt stay in the same turn, because they share the prompt's prefill.
TURN_SAMPLES: Final = 64
_LOOKAHEAD: Final = 1024  # how many waiting requests are searched for one of another API call


def next_turn(req: Request, previous: FairnessTurn | None, current_round: int) -> FairnessTurn:
    """Returns the turn that `req` belongs to. `previous` is the turn of the preceding request of its API call."""
    if previous is None:
        return FairnessTurn(current_round + 1, is_repeat=False)
    if previous.size < TURN_REQUESTS or req.params.sampler.sample_index % TURN_SAMPLES:
        previous.size += 1
        return previous
    return FairnessTurn(max(previous.round, current_round) + 1, is_repeat=True)


class BatchShares:
    """Applies rules 2 and 3 of this module's docstring to the batch slots that each API call holds at one moment."""

    def __init__(self, running: list[Request], waiting: WaitingList) -> None:
        self._waiting = waiting
        self._batch_slots = len(running)
        self._held = Counter(req.params.parents[0] for req in running if req.params.parents)
        self._large = {call for call in self._held if self._size(call) > TURN_SAMPLES}
        self._biggest = {call for call, _ in self._held.most_common(1)}  # a set of one call, or an empty one

    def overtaker_of(self, head: Request) -> Request | None:
        """Returns a waiting request that must be admitted before `head`, the first in the queue, or None.

        There can be such a request only if the API call of `head` is subject to rule 2 or rule 3.
        """
        call = head.call
        if self._size(call) > TURN_SAMPLES and self._spare(self._large) >= 0:
            small = self._first_waiting(self._large | {call}, self._is_small)
            if small:
                return small
        if call in self._biggest and self._spare(self._biggest) >= 0:
            return self._first_waiting(self._biggest, lambda other: other != call)
        return None

    def owed_to(self, head: Request) -> tuple[Collection[str], int]:
        """Returns the calls that must give up batch slots for `head`, and how many they can spare in all."""
        call = head.call
        if self._is_small(call) and self._spare(self._large) > 0:
            return self._large, self._spare(self._large)
        if call in self._biggest:
            return self._biggest, 0
        return self._biggest, max(self._spare(self._biggest), 0)

    def _size(self, call: str) -> int:
        return self._held[call] + self._waiting.count_named(call)

    def _is_small(self, call: str) -> bool:
        return self._size(call) <= TURN_REQUESTS

    def _spare(self, calls: set[str]) -> int:
        """Returns how many batch slots `calls` hold beyond their share.

        Their share is one more than all other calls hold together, and at least `TURN_REQUESTS`. Above that share,
        `calls` lose batch slots by preemption. At exactly that share, where the result is 0, they lose none but must
        still let other calls overtake them in the queue. Otherwise their preempted requests would at once be admitted
        to the batch slots that they had just given up.
        """
        held = sum(self._held[call] for call in calls)
        return held - max(self._batch_slots - held + 1, TURN_REQUESTS)

    def _first_waiting(self, passed: set[str], may_pass: Callable[[str], bool]) -> Request | None:
        """Returns the first waiting request whose call `may_pass`.

        The search is skipped if the queue holds only requests of the calls in `passed`.
        """
        if sum(map(self._waiting.count_named, passed)) >= len(self._waiting):
            return None
        return self._waiting.first_of_call(may_pass, _LOOKAHEAD)


def spare_requests(running: Iterable[Request], calls: Collection[str], spare: int) -> list[Request]:
    """Returns up to `spare` running requests of `calls`, those with the least output first."""
    own = (req for req in running if req.call in calls)
    return sorted(own, key=lambda req: (req.output_length, -req.serial))[:spare]
