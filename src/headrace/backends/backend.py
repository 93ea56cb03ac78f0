"""The interface between the model runner and a backend: compile a forward pass, then run batches through it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, Final, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import Context, EmbeddingOps, EncoderOps, HeadShape, Indexer, LiveOps, Tensor
from headrace.core.info import Limits
from headrace.core.kv_store import KvLayout, KvStore
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob
from headrace.core.step import LogitEdits

# Returned in place of a token when the logits hold a NaN or +inf, or when every token is masked.
NO_TOKEN: Final = -2

# A model's forward pass. It returns the logits, or the output of an embedding model or of an encoder stage.
Forward = Callable[[Context], Tensor]


class KvShape(Struct, frozen=True):
    """The shape of a model's KV cache, and which positions each layer attends to."""

    layers: int
    heads: HeadShape
    int8: bool = False  # int8 with a float32 scale for each head's key and value; otherwise, and if latent, 16 bits
    window: int = 0  # the sliding window: position `p` attends to positions above `p - window`; 0 for none
    window_layers: tuple[int, ...] = ()  # the sliding-window layers, ascending
    block: int = 1  # a token also attends ahead, to the next multiple of this in its sequence; excludes a window
    indexer: Indexer | None = None  # for sparse attention, which needs latent heads and excludes a window or block

    @property
    def groups(self) -> tuple["KvShape", ...]:
        """The shape of each KV pool: the full-attention layers, which may be none, and any sliding-window layers."""
        counts = [self.layers - len(self.window_layers), len(self.window_layers)] if self.window else [self.layers]
        return tuple(KvShape(count, self.heads, self.int8, indexer=self.indexer) for count in counts)

    def place(self, layer: int) -> tuple[int, int]:
        """Returns the layer's group, and its index in that group."""
        before = bisect_left(self.window_layers, layer)
        return (1, before) if layer in self.window_layers else (0, layer - before)

    @property
    def bytes_per_token(self) -> int:
        """The KV bytes of one token, summed over all groups."""
        size, copies = self.heads.size, 1 if self.heads.latent else 2
        return self.layers * self.heads.kv * copies * (size + 4 if self.int8 else size * 2) + self.index_bytes_per_token

    @property
    def index_bytes_per_token(self) -> int:
        return self.layers * self.indexer.size * 2 if self.indexer else 0

    def layout(self, backend: str, dtype: str, head_bytes: int) -> KvLayout:
        """Returns the layout of this shape's pages. Call it on one of the `groups`."""
        return KvLayout(backend, dtype, self.layers, self.heads.kv, self.heads.size, head_bytes)


class LogitsRequest(Struct, gc=False):
    """Asks for the logits at one of the batch's tokens, to sample the next token or get the logprob of a known one."""

    index: int  # into `Batch.tokens`
    sampler_or_token: Sampler | int
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None


class InputEmbeddings(Struct):
    """Embeddings that replace some tokens' rows of the embedding table. Those tokens' ids must still be valid."""

    indexes: NDArray[np.int32]  # into `Batch.tokens`, ascending
    values: NDArray[np.float32]  # [indexes, width], contiguous


class AnswerWindows(Struct):
    """Answer-window attention: a token attends to its whole prompt, but only to the last `window` answer tokens.

    The KV slots in between may hold anything, and a page that lies entirely among them may be any page of the pool.
    """

    window: int  # as in `Limits`; it includes the token's own position
    starts: NDArray[np.int32]  # for each sequence, the position at which its answer starts


class Batch(Struct):
    """The input of one step, with the tokens of all its sequences concatenated.

    A sequence may read pages that an earlier sequence of the same batch writes. KV slots past a sequence's last
    position hold stale data, possibly NaN, which must not reach any result. In group 1 the same is true of slots before
    a token's sliding window, and a page that lies entirely before the window may be any page of that pool.
    """

    tokens: NDArray[np.int32]
    query_start_loc: NDArray[np.int32]  # [sequences + 1]: where each sequence starts in `tokens`, then the total
    start_positions: NDArray[np.int32]  # the position of each sequence's first token in this step
    batch_slots: NDArray[np.int32]  # each sequence's row of `page_tables`
    page_tables: NDArray[np.int32]  # [layer groups, batch slots, pages]; the same array in every batch
    logits_requests: list[LogitsRequest]  # by ascending index; from none to one for every token
    new_pages: list[int] = []  # the flat indexes of `page_tables` that were written since the previous batch
    token_types: NDArray[np.int32] | None = None  # aligned with `tokens`; a `CompiledEmbedder` needs them
    adapters: NDArray[np.int32] | None = None  # each sequence's LoRA slot, where 0 is none; None if all are 0
    input_embeddings: InputEmbeddings | None = None
    rotary_positions: NDArray[np.int32] | None = None  # M-RoPE positions, [3, tokens]; None means the KV positions
    buffered: int = 0  # as in `StepPlan`
    answer_windows: AnswerWindows | None = None
    long_rope: NDArray[np.int32] | None = None  # for each token, 1 for longrope's long frequencies; None if all are 0


class SamplerOutput(Struct):
    tokens: list[int]  # one for each logits request
    logprobs: dict[int, TokenLogprob]  # by logits request, for those that asked for logprobs and got a token
    misses: int = 0  # as in `StepResult`


class PendingSamplerOutput(Protocol):
    def wait(self) -> SamplerOutput: ...


class ReadySamplerOutput(Struct, frozen=True):
    """The `PendingSamplerOutput` of a step that finished before `launch` returned."""

    sampler_output: SamplerOutput

    def wait(self) -> SamplerOutput:
        return self.sampler_output


class CompiledModel(Protocol):
    """A compiled forward pass with its KV pools, whose memory is touched only as pages are used."""

    @property
    def kv(self) -> KvStore:
        """The pages of group 0, for `max_total_tokens`. If the group has no layers, its pages have no bytes."""

    @property
    def window_kv(self) -> KvStore | None:
        """The pages of the sliding-window layers (group 1), for `max_window_tokens`."""

    @property
    def device_kv(self) -> KvStore | None:
        """HiSparse's device pool (group 1), for `max_device_tokens`.

        If there is one, `kv` is the host pool, and the pages of neither include index keys.
        """

    def launch(self, batch: Batch) -> PendingSamplerOutput: ...


class Backend(Protocol):
    @property
    def ops(self) -> LiveOps: ...

    @property
    def description(self) -> str:
        """For the log and the info routes, such as "cpu (avx2, 2 threads)"."""

    def compile(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledModel:
        """Compiles a forward pass for batches of at most `limits.step_tokens` tokens."""


class CompiledEmbedder(Protocol):
    """A compiled forward pass that ends in pooling, with its KV pool."""

    def embed(self, batch: Batch) -> NDArray[np.float32]:
        """Returns one embedding for each sequence. The batch has no logits requests."""


class CompiledEncoder(Protocol):
    """The compiled stages of a vision encoder, each a forward pass that begins with `input_embeddings`.

    The stages share a KV pool and a workspace, whose memory is touched only as it is used.
    """

    def run(self, stage: int, batch: Batch) -> NDArray[np.float32]:
        """Returns a new array with a row for each token. No sequence affects another's bits.

        The batch has no logits requests, and any entry of its page tables may have changed. A sequence also attends to
        the KV that earlier runs stored before its start position.
        """


@runtime_checkable
class EncodingBackend(Backend, Protocol):
    @property
    def ops(self) -> EncoderOps: ...

    def compile_encoder(self, stages: Sequence[Forward], kv: KvShape, limits: Limits) -> CompiledEncoder: ...


@runtime_checkable
class EmbeddingBackend(Backend, Protocol):
    @property
    def ops(self) -> EmbeddingOps: ...

    def compile_embedder(self, forward: Forward, kv: KvShape, limits: Limits) -> CompiledEmbedder: ...


@runtime_checkable
class Accelerator(Backend, Protocol):
    """A backend with its own memory and work queue. Its models accept `PENDING_TOKEN` in tokens and in histories."""

    def set_activation_dtype(self, dtype: np.dtype[Any]) -> None:
        """Sets the activations' dtype, before any weights are loaded. The default is the first unquantized matrix's."""

    def free_memory(self) -> int: ...

    def spare_memory(self) -> int:
        """Returns the bytes that can be allocated while serving, beyond what steps need."""

    def working_memory(self, forward: Forward, kv: KvShape, limits: Limits) -> int:
        """Returns the bytes to leave free beside the weights and the KV pool, measured by running the largest step."""
