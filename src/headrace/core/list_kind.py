"""The places where a live request can be, and how each one counts."""

from enum import Enum, StrEnum


class Load(StrEnum):
    """What a list's length means to a gauge or a router."""

    RUNNING = "running"  # steps are computing it
    CAPACITY = "capacity"  # waits for a row or for KV
    DEFERRED = "deferred"  # waits for something else
    NONE = "none"  # asks nothing more of the engine


class ListKind(Enum):
    """Readers go by `load`, `holds_kv` and `blocks_idle`, so a new kind shows up in all of them."""

    GRAMMAR = ("grammar", Load.DEFERRED)  # its grammar is compiling
    WAITING = ("waiting", Load.CAPACITY)  # new or retracted
    CHUNKED = ("chunked", Load.RUNNING, True)  # partway through its prompt
    PREFILL_LAUNCHED = ("prefill_launched", Load.RUNNING, True)  # its last chunk is in flight
    DECODING = ("decoding", Load.RUNNING, True)
    RESTORING = ("restoring", Load.DEFERRED, True)  # its prefix is coming back from host memory or a folder
    WITHHELD = ("withheld", Load.NONE, False, False)  # finished, its KV free and its final reply deferred
    # On a prefill worker:
    PD_BOOTSTRAP = ("pd_bootstrap", Load.DEFERRED)  # its decode worker is not ready
    PD_SENDING = ("pd_sending", Load.DEFERRED, True)  # computed; its KV has yet to leave
    # On a decode worker:
    PD_PREALLOC = ("pd_prealloc", Load.DEFERRED)  # its prefill worker is not ready
    PD_RECEIVING = ("pd_receiving", Load.DEFERRED, True)  # its KV is arriving
    PD_RETRACTED = ("pd_retracted", Load.CAPACITY)  # has lost its KV, and will compute it here
    PD_HELD = ("pd_held", Load.CAPACITY)  # the same, until a pause ends

    _value_: str
    load: Load
    holds_kv: bool  # and a row
    blocks_idle: bool

    def __new__(cls, label: str, load: Load, holds_kv: bool = False, blocks_idle: bool = True) -> "ListKind":
        kind = object.__new__(cls)
        kind._value_ = label
        kind.load = load
        kind.holds_kv = holds_kv
        kind.blocks_idle = blocks_idle
        return kind

    # Enum's own hash is a Python call, and every snapshot is keyed by kind.
    __hash__ = object.__hash__
