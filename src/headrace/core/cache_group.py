"""Cache groups as the scheduler and the runner see them: each one's kind, its KV pool, and its data in a step.

A cache group is a set of layers that keep their KV in the same way, in one pool and under one page table for each
request. Any list or tuple with one item for each cache group follows the model's order of groups.

The first group is called the *primary* group. It never has a sliding window, so a model with only sliding-window layers
gets a primary group without layers. KV cache events and the record of weight versions identify KV by the primary
group's page numbers.
"""

from enum import Enum

from msgspec import Struct


class CacheKind(Enum):
    FULL = "full attention"
    LATENT = "latent"  # full attention over compressed keys (MLA)
    SLIDING_WINDOW = "sliding window"
    ANSWER_WINDOW = "answer window"  # a generated token attends to the whole prompt and the last generated tokens
    HOST_OFFLOADED = "host-offloaded"  # HiSparse: device pages for layers whose latent group is in host memory
    RECURRENT = "recurrent state"  # a state of fixed size for each sequence, in place of KV for each token


class PoolSpec(Struct, frozen=True):
    """The KV pool of one cache group."""

    tokens: int  # the capacity, a whole number of pages; 0 for a recurrent group, which has no pages
    kind: CacheKind = CacheKind.FULL
    # The length in tokens of a sliding window or an answer window, counting the token that attends. For a
    # host-offloaded group, this is instead the size of the device buffer: the KV slots that a request keeps on the
    # device while it decodes.
    window: int = 0
    state_slots: int = 0  # a recurrent group's capacity; a slot holds one state of all its layers
    max_draft_tokens: int = 0  # how many draft tokens a recurrent group can record for each batch slot

    @property
    def sliding_window(self) -> int:
        return self.window if self.kind is CacheKind.SLIDING_WINDOW else 0


class BufferedDecodes(Struct, frozen=True, gc=False):
    """A host-offloaded group's input to a step."""

    num_reqs: int  # the number of leading requests that decode from a device buffer, and not from their whole KV


class BufferMisses(Struct, frozen=True, gc=False):
    """A host-offloaded group's output from a step."""

    keys: int  # the number of keys fetched from the host pool into device buffers, over all layers
