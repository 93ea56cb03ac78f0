"""The places where a live request can be, and how each one counts."""

from enum import Enum, StrEnum


class Load(StrEnum):
    """What a list's length means to a gauge or a router."""

    RUNNING = "running"  # steps are computing it
    CAPACITY = "capacity"  # waits for a row or for KV
    DEFERRED = "deferred"  # waits for something else
    NONE = "none"  # asks nothing more of the engine


class ListKind(Enum):
    """Readers go by `load`, `waits_for`, `holds_kv` and `blocks_idle`, so a new kind shows up in all of them."""

    GRAMMAR = ("grammar", Load.DEFERRED, "its grammar to compile")
    WAITING = ("waiting", Load.CAPACITY, "a row in the batch, and KV pages")  # new or retracted
    CHUNKED = ("chunked", Load.RUNNING, "steps to compute the rest of its prompt", True)
    PREFILL_LAUNCHED = ("prefill_launched", Load.RUNNING, "the step that ends its prompt", True)
    DECODING = ("decoding", Load.RUNNING, "its next token", True)
    DLLM = ("dllm", Load.RUNNING, "passes to fill its block", True)  # a diffusion model's, in place of the last two
    RESTORING = ("restoring", Load.DEFERRED, "its prefix to come back from host memory or a folder", True)
    HISPARSE_STAGING = ("hisparse_staging", Load.DEFERRED, "its KV to be copied to the host pool", True)
    PARKED = ("parked", Load.DEFERRED, "the window before it to end")  # of a document
    WITHHELD = ("withheld", Load.NONE, "the work that defers its reply", False, False)  # finished, and its KV free
    # On a prefill worker:
    PD_BOOTSTRAP = ("pd_bootstrap", Load.DEFERRED, "its decode worker to be ready")
    PD_SENDING = ("pd_sending", Load.DEFERRED, "its KV to reach its decode worker", True)
    # On a decode worker:
    PD_PREALLOC = ("pd_prealloc", Load.DEFERRED, "its prefill worker to be ready")
    PD_RECEIVING = ("pd_receiving", Load.DEFERRED, "its KV to arrive", True)
    PD_RETRACTED = ("pd_retracted", Load.CAPACITY, "a row and KV pages, to compute its lost KV here")
    PD_HELD = ("pd_held", Load.CAPACITY, "the pause to end")  # and then for the same

    _value_: str
    load: Load
    waits_for: str  # completes "Its requests wait for ..."
    holds_kv: bool  # and a row
    blocks_idle: bool

    def __new__(
        cls, label: str, load: Load, waits_for: str, holds_kv: bool = False, blocks_idle: bool = True
    ) -> "ListKind":
        kind = object.__new__(cls)
        kind._value_ = label
        kind.load = load
        kind.waits_for = waits_for
        kind.holds_kv = holds_kv
        kind.blocks_idle = blocks_idle
        return kind

    @property
    def retractable(self) -> bool:
        """Whether its KV may be taken to make room. A peer has a part in that of the others."""
        return self.holds_kv and self not in (ListKind.PD_SENDING, ListKind.PD_RECEIVING)

    # Enum's own hash is a Python call, and every snapshot is keyed by kind.
    __hash__ = object.__hash__
