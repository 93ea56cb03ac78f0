"""The places where a live request can be, and how each one counts."""

from enum import Enum, StrEnum


class Load(StrEnum):
    """What a list's length means to a gauge or a router."""

    RUNNING = "running"  # holds a row and KV
    CAPACITY = "capacity"  # waits for a row or for KV
    DEFERRED = "deferred"  # waits for something else
    NONE = "none"  # asks nothing more of the engine


class ListKind(Enum):
    """Readers go by `load` and `blocks_idle`, so a new kind shows up in all of them."""

    GRAMMAR = ("grammar", Load.DEFERRED)  # its grammar is compiling
    WAITING = ("waiting", Load.CAPACITY)  # new or retracted; owns no KV
    CHUNKED = ("chunked", Load.RUNNING)  # partway through its prompt
    PREFILL_LAUNCHED = ("prefill_launched", Load.RUNNING)  # its last chunk is in flight
    DECODING = ("decoding", Load.RUNNING)
    WITHHELD = ("withheld", Load.NONE, False)  # finished, its KV free and its final reply deferred

    _value_: str
    load: Load
    blocks_idle: bool

    def __new__(cls, label: str, load: Load, blocks_idle: bool = True) -> "ListKind":
        kind = object.__new__(cls)
        kind._value_ = label
        kind.load = load
        kind.blocks_idle = blocks_idle
        return kind

    # Enum's own hash is a Python call, and every snapshot is keyed by kind.
    __hash__ = object.__hash__
