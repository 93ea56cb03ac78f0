"""Cache groups as the scheduler and the runner see them: each one's kind, its KV pool, and its data in a step.

A cache group is a set of layers that keep their KV in the same way, in one pool and under one page table for each
request. Every per-group sequence in the engine is in the model's order of groups. The first is the *primary* group: it
has no sliding window and may have no layers, and its page numbers identify KV in cache events and weight versions.
"""

from enum import Enum

from msgspec import Struct


class CacheKind(Enum):
    FULL = "full attention"
    LATENT = "latent"  # full attention over compressed keys (MLA)
    SLIDING_WINDOW = "sliding window"
    ANSWER_WINDOW = "answer window"  # a generated token attends to the whole prompt and the last generated tokens
    HOST_OFFLOADED = "host-offloaded"  # HiSparse: device pages for layers whose latent group is in host memory


class PoolSpec(Struct, frozen=True):
    """The KV pool of one cache group."""

    tokens: int  # the capacity, a whole number of pages
    kind: CacheKind = CacheKind.FULL
    # The tokens of a sliding or answer window, including the attending one. For a host-offloaded group, the device
    # slots that a request keeps while it decodes.
    window: int = 0

    @property
    def sliding_window(self) -> int:
        return self.window if self.kind is CacheKind.SLIDING_WINDOW else 0


class BufferedDecodes(Struct, frozen=True, gc=False):
    """A host-offloaded group's input to a step."""

    num_reqs: int  # the number of leading requests that decode from a device buffer, and not from their whole KV


class BufferMisses(Struct, frozen=True, gc=False):
    """A host-offloaded group's output from a step."""

    keys: int  # the number of keys fetched from the host pool into device buffers, over all layers
