"""Keeps one call with many samples or prompts from shutting out the others.

Two rules do it, both among requests of one priority. In the queue, a large call is cut into turns, and other calls go
between them. In the batch, a call that holds more slots than all others together lets them pass, and gives up slots.
Small calls are served in their order of arrival, and a large call that is alone has the whole server.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import Final

from headrace.core.request import Request, Turn

TURN_REQUESTS: Final = 8  # a turn ends after this many, at the next prompt; a call always keeps as many batch slots
TURN_SAMPLES: Final = 64  # a prompt's samples stay together up to this many, because they share its prefill
_LOOKAHEAD: Final = 1024  # how far down the queue another call is looked for


def call_of(req: Request) -> str:
    return req.spec.parents[0] if req.spec.parents else req.spec.rid


def next_turn(req: Request, previous: Turn | None, current_round: int) -> Turn:
    """`previous` is the turn of the request before it in its call."""
    if previous is None:
        return Turn(current_round + 1, False, 1)
    if previous.size < TURN_REQUESTS:
        return previous._replace(size=previous.size + 1)
    if req.spec.sampler.choice % TURN_SAMPLES:
        return previous
    return Turn(max(previous.round, current_round) + 1, True, 1)


def dominant_call(running: list[Request]) -> tuple[str | None, int]:
    """The call that holds more than its share of the batch, if one does, and how many slots it could spare."""
    if len(running) < TURN_REQUESTS:
        return None, 0
    ((call, held),) = Counter(map(call_of, running)).most_common(1)
    # It still counts as dominant without the spare slots, so it cannot take them back from whoever got them.
    spare = held - max(len(running) - held + 1, TURN_REQUESTS)
    return (call, spare) if spare >= 0 else (None, 0)


def first_of_another_call(queue: Iterator[Request], head: Request) -> Request | None:
    equals = takewhile(lambda req: req.spec.priority == head.spec.priority, islice(queue, _LOOKAHEAD))
    return next((req for req in equals if call_of(req) != call_of(head)), None)


def spare_requests(running: Iterable[Request], call: str, spare: int) -> list[Request]:
    """Those of `call` that have the least to lose, in that order."""
    own = (req for req in running if call_of(req) == call)
    return sorted(own, key=lambda req: (req.output_length, -req.serial))[:spare]
