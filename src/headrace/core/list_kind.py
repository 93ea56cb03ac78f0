"""The request lists that a live request can be in, and how each one counts towards load."""

from enum import Enum, StrEnum


class Load(StrEnum):
    """The category under which a request list's members are counted, in metrics and in load reports to a router."""

    RUNNING = "running"  # steps are computing the request
    CAPACITY = "capacity"  # the request waits for a batch slot or for KV pages
    DEFERRED = "deferred"  # the request waits for anything else, such as its grammar or a KV transfer
    NONE = "none"  # the request needs nothing more from the engine


class ListKind(Enum):
    """Names a request list and declares its properties.

    Metrics, aborts and idleness checks read only `load`, `waits_for`, `holds_kv` and `blocks_idle`, so they cover a new
    kind without being changed.
    """

    # Each value is (label, load, waits_for, holds_kv, blocks_idle). The last two default to False and True.
    GRAMMAR = ("grammar", Load.DEFERRED, "its grammar to compile")
    WAITING = ("waiting", Load.CAPACITY, "a batch slot and KV pages")  # new or retracted
    CHUNKED = ("chunked", Load.RUNNING, "the rest of its chunked prefill", True)
    PREFILL_LAUNCHED = ("prefill_launched", Load.RUNNING, "the step with its last prefill chunk", True)
    DECODING = ("decoding", Load.RUNNING, "its next token", True)
    # A diffusion model's requests are in this list instead of `PREFILL_LAUNCHED` and `DECODING`.
    DLLM = ("dllm", Load.RUNNING, "denoising steps to fill its block", True)
    RESTORING = ("restoring", Load.DEFERRED, "its prefix to be restored from the host cache or storage", True)
    HISPARSE_STAGING = ("hisparse_staging", Load.DEFERRED, "its KV to be copied to the host pool", True)
    # A request for one page group of a document, which may start only when the previous page group has ended.
    PARKED = ("parked", Load.DEFERRED, "the window before it to end")
    # A request that has finished and freed its KV, but whose final output is held back until a `ReleaseReplyReq`.
    WITHHELD = ("withheld", Load.NONE, "the work that defers its reply", False, False)
    # On a prefill worker:
    PD_BOOTSTRAP = ("pd_bootstrap", Load.DEFERRED, "its decode worker to be ready")
    PD_SENDING = ("pd_sending", Load.DEFERRED, "its KV to reach its decode worker", True)
    # On a decode worker:
    PD_PREALLOC = ("pd_prealloc", Load.DEFERRED, "its prefill worker to be ready")
    PD_RECEIVING = ("pd_receiving", Load.DEFERRED, "its KV to arrive", True)
    PD_RETRACTED = ("pd_retracted", Load.CAPACITY, "a batch slot and KV pages, to compute its lost KV here")
    # Requests that a pause has retracted. When the pause ends, the decode worker recomputes their KV itself, as it does
    # for those in `PD_RETRACTED`.
    PD_HELD = ("pd_held", Load.CAPACITY, "the pause to end")

    _value_: str
    load: Load
    waits_for: str  # a phrase that completes "Its requests wait for ..."
    holds_kv: bool  # whether its requests hold KV pages, and with them a batch slot
    blocks_idle: bool  # whether its requests keep the scheduler from counting as idle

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
        """Whether these requests may be retracted to free KV pages. Those in a KV transfer with a peer may not."""
        return self.holds_kv and self not in (ListKind.PD_SENDING, ListKind.PD_RECEIVING)

    # Every snapshot builds a dict that is keyed by `ListKind`. Enum's `__hash__` is written in Python, so the faster
    # one of `object` replaces it.
    __hash__ = object.__hash__
