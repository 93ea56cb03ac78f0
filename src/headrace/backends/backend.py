"""What a runner needs of a backend: compile a forward pass, then run batches through it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import Context, EmbeddingOps, EncoderOps, Heads, Indexer, LiveOps, Tensor
from headrace.core.info import Limits
from headrace.core.kv_store import KvLayout, KvStore
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob
from headrace.core.step import LogitEdits

# Read in place of a token where the logits hold a NaN or +inf, or where every token is ruled out.
NO_TOKEN: Final = -2

Forward = Callable[[Context], Tensor]  # gives the readout rows' logits, or what an `Embedder` or `Encoder` returns


class KvShape(Struct, frozen=True):
    layers: int
    heads: Heads
    int8: bool = False  # each key and value of each head has a float32 scale; otherwise 16 bits, as latent heads are
    window: int = 0  # a token at position `p` sees those above `p - window`; 0 if no layer has a window
    window_layers: tuple[int, ...] = ()  # rising
    block: int = 1  # a token also sees ahead, up to the next multiple of this or its segment's end; not with a window
    indexer: Indexer | None = None  # only for latent heads, and with no window or block

    @property
    def groups(self) -> tuple["KvShape", ...]:
        """A pool each: the layers that see everything, which may be none, and then any that have the window."""
        counts = [self.layers - len(self.window_layers), len(self.window_layers)] if self.window else [self.layers]
        return tuple(KvShape(count, self.heads, self.int8, indexer=self.indexer) for count in counts)

    def place(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its index there."""
        before = bisect_left(self.window_layers, layer)
        return (1, before) if layer in self.window_layers else (0, layer - before)

    @property
    def bytes_per_token(self) -> int:
        """Over all groups."""
        size, copies = self.heads.size, 1 if self.heads.latent else 2
        return self.layers * self.heads.kv * copies * (size + 4 if self.int8 else size * 2) + self.index_bytes_per_token

    @property
    def index_bytes_per_token(self) -> int:
        return self.layers * self.indexer.size * 2 if self.indexer else 0

    def layout(self, backend: str, dtype: str, head_bytes: int) -> KvLayout:
        """Of one of the `groups`."""
        return KvLayout(backend, dtype, self.layers, self.heads.kv, self.heads.size, head_bytes)


class LogitsRequest(Struct, gc=False):
    """What to do with the logits of one of the batch's tokens: draw the next token, or score a given one."""

    index: int  # into `Batch.tokens`
    choose: Sampler | int
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None


class InputEmbeddings(Struct):
    """Rows that stand in for some tokens' embeddings. Those tokens are still in the vocabulary."""

    indexes: NDArray[np.int32]  # into `Batch.tokens`, rising
    values: NDArray[np.float32]  # [indexes, width], contiguous


class AnswerWindows(Struct):
    """A token sees all positions before its segment's start here, and of the later ones only the last `window`.

    The slots in between may hold anything, and a page that lies wholly among them may be any page of the pool.
    """

    window: int  # that of `Limits`; it counts the token's own position
    starts: NDArray[np.int32]


class Batch(Struct):
    """A step, flattened. Segment `s` owns `tokens[bounds[s]:bounds[s + 1]]`, from position `starts[s]`.

    A segment may read pages that an earlier segment of the same batch writes. Slots past a segment's
    last position hold leftovers, possibly NaN, which must not reach any result. The same holds in group 1 for
    slots before a token's window, and a page that lies wholly before it may be any page of that pool.
    """

    tokens: NDArray[np.int32]
    bounds: NDArray[np.int32]
    starts: NDArray[np.int32]
    rows: NDArray[np.int32]
    page_tables: NDArray[np.int32]  # [layer groups, rows, pages]; the same array in every batch
    logits_requests: list[LogitsRequest]  # by rising index; there may be none, or one for every token
    new_pages: list[int] = []  # the flat indexes of `page_tables` that were written since the batch before
    token_types: NDArray[np.int32] | None = None  # aligned with `tokens`; an `Embedder` needs them
    adapters: NDArray[np.int32] | None = None  # each segment's LoRA slot, where 0 is none; None if all are 0
    given: InputEmbeddings | None = None
    rotary_positions: NDArray[np.int32] | None = None  # [3, tokens], for a rotary with axes; None means the KV's
    buffered: int = 0  # as in `StepPlan`
    answers: AnswerWindows | None = None
    long_rope: NDArray[np.int32] | None = None  # for each token, 1 to take a rotary's long frequencies; None if all 0


class SamplerOutput(Struct):
    tokens: list[int]  # for each readout
    logprobs: dict[int, TokenLogprob]  # by readout, for those that asked and have a token
    misses: int = 0  # as in `StepResult`


class PendingSamplerOutput(Protocol):
    def wait(self) -> SamplerOutput: ...


class ReadySamplerOutput(Struct, frozen=True):
    """The `PendingSamplerOutput` of a step that ran within its launch."""

    sampler_output: SamplerOutput

    def wait(self) -> SamplerOutput:
        return self.sampler_output


class Program(Protocol):
    """A forward pass with its KV pool, whose memory is touched only as pages are used."""

    @property
    def kv(self) -> KvStore:
        """Group 0, of `max_total_tokens`. Without layers, its pages have no bytes."""

    @property
    def window_kv(self) -> KvStore | None:
        """Group 1, of `max_window_tokens`."""

    @property
    def device_kv(self) -> KvStore | None:
        """Group 1, of `max_device_tokens`. `kv` is then the host pool, and the pages of neither have index keys."""

    def launch(self, batch: Batch) -> PendingSamplerOutput: ...


class Backend(Protocol):
    @property
    def ops(self) -> LiveOps: ...

    @property
    def description(self) -> str:
        """For the log and the info routes, such as "cpu (avx2, 2 threads)"."""

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> Program:
        """A batch has at most `step_tokens`."""


class Embedder(Protocol):
    """A forward pass that pools, with its KV pool."""

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        """A row for each segment. The batch has no readouts."""


class Encoder(Protocol):
    """Passes that begin with `given_rows`. They share a KV pool and a workspace, touched only as they are used."""

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        """A fresh row for each token, whose bits no other segment affects. The batch has no readouts, and any
        entry of its page tables may have changed. A segment sees what earlier runs stored before its start."""


@runtime_checkable
class EncodingBackend(Backend, Protocol):
    @property
    def ops(self) -> EncoderOps: ...

    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> Encoder: ...


@runtime_checkable
class EmbeddingBackend(Backend, Protocol):
    @property
    def ops(self) -> EmbeddingOps: ...

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> Embedder: ...


@runtime_checkable
class Accelerator(Backend, Protocol):
    """A backend with memory and a queue of its own. Its programs take `PENDING_TOKEN`, in tokens and in histories."""

    def choose_activations(self, dtype: np.dtype[Any]) -> None:
        """Call it before any weights are loaded. Otherwise activations follow the first unquantised matrix."""

    def free_memory(self) -> int: ...

    def spare_memory(self) -> int:
        """What can be taken while serving, beyond what steps need."""

    def working_memory(self, forward: Forward, kv: KvShape, limits: Limits) -> int:
        """The bytes to leave free beside the weights and the KV pool, measured by running the largest step."""
