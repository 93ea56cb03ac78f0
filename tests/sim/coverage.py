"""Counts which events have happened to a request in which list."""

from collections import Counter
from enum import Enum, auto

from headrace.core.list_kind import ListKind, Load

_RESUMING = (ListKind.PD_RETRACTED, ListKind.PD_HELD)
_NOT_IN_PAIRS = (ListKind.HISPARSE_STAGING, ListKind.DLLM)


class Event(Enum):
    # These hit one request, and count for the list that it was in.
    ABORT = auto()
    DISCONNECT = auto()
    TIMEOUT = auto()
    STEP_FAILURE = auto()
    GRAMMAR_FAILURE = auto()
    DISPLACEMENT = auto()
    RETRACTION = auto()
    DRAFT_ACCEPTED = auto()
    RETRY = auto()
    PEER_ENDED = auto()
    LINK_LOST = auto()
    COPY_FAILURE = auto()
    # These hit the server, and count for every list that held a request.
    ARRIVAL = auto()
    ABORT_ALL = auto()
    PAUSE_ABORT = auto()
    PAUSE_RETRACT = auto()
    PAUSE_IN_PLACE = auto()
    CONTINUE = auto()
    FLUSH = auto()
    VERSION_CHANGE = auto()
    WEIGHT_SWAP = auto()
    FAILED_UPDATE = auto()
    SLEEP = auto()
    WAKE = auto()
    UNPIN = auto()
    CUT = auto()
    RESTART = auto()  # of another worker


def is_possible(kind, event):
    """Every pair is possible unless it is ruled out here, so a new kind of list must be covered too."""
    match event:
        case Event.PEER_ENDED | Event.LINK_LOST | Event.CUT | Event.RESTART if kind in _NOT_IN_PAIRS:
            return False
        case Event.COPY_FAILURE:
            return kind is ListKind.HISPARSE_STAGING
        case Event.STEP_FAILURE:
            return kind.load is Load.RUNNING
        case Event.RETRACTION:
            return kind.holds_kv
        case Event.RETRY:
            return kind in (ListKind.RESTORING, ListKind.CHUNKED, ListKind.PREFILL_LAUNCHED, ListKind.PD_SENDING)
        case Event.PEER_ENDED | Event.LINK_LOST:
            # These requests are past their KV transfer, and a link of a chain has no peer.
            return kind not in (*_RESUMING, ListKind.DECODING, ListKind.WITHHELD, ListKind.PARKED)
        case Event.GRAMMAR_FAILURE:
            # A mask can also fail just after its request has moved elsewhere, but too rarely to require.
            return kind in (ListKind.GRAMMAR, ListKind.DECODING)
        case Event.DRAFT_ACCEPTED:
            return kind is ListKind.DECODING
        case Event.DISPLACEMENT:
            return kind.load in (Load.CAPACITY, Load.DEFERRED) and not kind.holds_kv and kind not in _RESUMING
        case Event.WEIGHT_SWAP | Event.SLEEP:
            return kind is not ListKind.PREFILL_LAUNCHED  # these events wait for the in-flight steps
        case Event.TIMEOUT:
            return kind is not ListKind.WITHHELD
    return True


class Coverage(Counter):
    def missing(self):
        return [(k, e) for k in ListKind for e in Event if is_possible(k, e) and not self[k, e]]

    def table(self):
        rows = [["", *(kind.value for kind in ListKind)]]
        for event in Event:
            cells = [str(self[kind, event]) if is_possible(kind, event) else "-" for kind in ListKind]
            rows.append([event.name.lower(), *cells])
        return "\n".join("".join(f"{cell:>18}" for cell in row) for row in rows)
