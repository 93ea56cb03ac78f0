"""The interface between the model runner and a backend: compile a forward pass, then run batches through it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.backends.ops import Context, EmbeddingOps, EncoderOps, HeadShape, Indexer, LiveOps, StateShape, Tensor
from headrace.backends.recurrent import RecurrentInputs
from headrace.core.cache_group import BufferedDecodes, BufferMisses, CacheKind
from headrace.core.info import Limits
from headrace.core.kv_store import KvLayout, KvStore
from headrace.core.sampling import LogprobOptions, Sampler, TokenLogprob
from headrace.core.step import LogitEdits

# Returned in place of a token when the logits hold a NaN or +inf, or when every token is masked.
NO_TOKEN: Final = -2

# A model's forward pass. It returns the logits, or the output of an embedding model or of an encoder stage.
Forward = Callable[[Context], Tensor]


class CacheGroup(Struct, frozen=True):
    """Layers that keep their KV in the same way and have the same heads. See `core.cache_group`."""

    kind: CacheKind
    layers: tuple[int, ...]  # the layers that store their KV in this group, in ascending order
    heads: HeadShape
    # The size of the group's sliding window or answer window, in tokens, as in `PoolSpec`. With a sliding window,
    # position `p` attends to positions above `p - window`.
    window: int = 0
    # At most one latent group has an indexer, for sparse attention. It cannot be combined with a diffusion block.
    indexer: Indexer | None = None
    state: StateShape | None = None  # set in a recurrent group, of which a model has at most one

    @classmethod
    def recurrent(cls, layers: Sequence[int], state: StateShape) -> "CacheGroup":
        """Returns a recurrent group. Its "KV heads", by which its `KvStore` splits a slot, are the state's groups."""
        heads = HeadShape(state.heads, state.groups, state.value_size)
        return cls(CacheKind.RECURRENT, tuple(layers), heads, state=state)

    @property
    def bytes_per_slot(self) -> int:
        """The size of a recurrent group's state slot."""
        return len(self.layers) * self.state.state_floats * 4 if self.state else 0

    @property
    def bytes_per_draft_token(self) -> int:
        """The size of one token in a recurrent group's draft record, of which each batch slot has one."""
        return len(self.layers) * self.state.draft_floats * 4 if self.state else 0

    @property
    def sliding_window(self) -> int:
        return self.window if self.kind is CacheKind.SLIDING_WINDOW else 0

    @property
    def index_bytes_per_token(self) -> int:
        return len(self.layers) * self.indexer.size * 2 if self.indexer else 0

    def bytes_per_token(self, int8: bool) -> int:
        if self.state:
            return 0
        vectors = 1 if self.heads.latent else 2  # a key and a value, unless the key holds the value
        vector_bytes = self.heads.size + 4 if int8 else self.heads.size * 2  # an int8 vector has a float32 scale
        return len(self.layers) * self.heads.kv * vectors * vector_bytes + self.index_bytes_per_token

    def layout(self, backend: str, dtype: str, head_bytes: int) -> KvLayout:
        return KvLayout(backend, dtype, len(self.layers), self.heads.kv, self.heads.size, head_bytes)


class KvShape(Struct, frozen=True):
    """The shape of a model's KV cache. A layer that reads another layer's KV is in no group."""

    groups: tuple[CacheGroup, ...]
    # If this is set, each head's key and value are int8 with a float32 scale. Otherwise they take 16 bits an element,
    # as latent heads always do.
    int8: bool = False
    # The block size of a diffusion model, or 1 for causal attention. A token also attends to the later tokens of its
    # diffusion block, and blocks start at multiples of this size. A size above 1 cannot be combined with a sliding
    # window or an answer window.
    block: int = 1
    # In these layers, a token of an image also attends to the later tokens of that image. A sliding window still counts
    # back from the token's own position.
    bidirectional_image_layers: frozenset[int] = frozenset()

    @classmethod
    def uniform(cls, layers: int, heads: HeadShape, int8: bool = False) -> "KvShape":
        """Returns the shape of `layers` layers that all have these heads, and no window."""
        return cls(
            (CacheGroup(CacheKind.LATENT if heads.latent else CacheKind.FULL, tuple(range(layers)), heads),), int8
        )

    def place(self, layer: int) -> tuple[int, int]:
        """Returns the first group that stores the layer, and the layer's index in that group."""
        for index, group in enumerate(self.groups):
            if layer in group.layers:
                return index, group.layers.index(layer)
        raise ValueError(f"layer {layer} is outside the KV cache")

    def group_of(self, layer: int) -> CacheGroup:
        return self.groups[self.place(layer)[0]]

    def find(self, kind: CacheKind) -> int | None:
        """Returns the index of the first group of this kind, if there is one."""
        return next((index for index, group in enumerate(self.groups) if group.kind is kind), None)

    @property
    def sparse_group(self) -> int | None:
        """The index of the cache group that has an indexer, or None if the model has no sparse attention.

        Under HiSparse, this group is the host pool, and a host-offloaded group holds the same layers' device pages.
        """
        return next((index for index, group in enumerate(self.groups) if group.indexer), None)

    @property
    def has_sliding_window(self) -> bool:
        return any(group.sliding_window for group in self.groups)

    @property
    def bytes_per_token(self) -> int:
        """The KV bytes of one token, summed over all groups."""
        return sum(group.bytes_per_token(self.int8) for group in self.groups)


class LogitsRequest(Struct, gc=False):
    """Asks for the logits at one of the batch's tokens, to sample the next token or get the logprob of a known one."""

    index: int  # the token's index in `Batch.tokens`
    sampler_or_token: Sampler | int
    logprobs: LogprobOptions | None = None
    edits: LogitEdits | None = None


class InputEmbeddings(Struct):
    """Embeddings that replace some tokens' rows of the embedding table. Those tokens' ids must still be valid."""

    indexes: NDArray[np.int32]  # the tokens' indexes in `Batch.tokens`, in ascending order
    # [indexes, (1 + DeepStack levels) * width], contiguous. A row holds the embedding, and then each level's features.
    values: NDArray[np.float32]


class AnswerWindows(Struct):
    """The per-step input of a cache group with an answer window.

    In such a group a token attends to its whole prompt, but only to the last `window` generated tokens (the answer).

    The KV slots between the prompt and that window may hold anything, and a page that lies entirely among them may be
    any page of the pool.
    """

    window: int  # the window's size, which includes the token's own position
    starts: NDArray[np.int32]  # for each sequence, the position at which its answer starts


GroupInput = AnswerWindows | BufferedDecodes | RecurrentInputs


class Batch(Struct):
    """The input of one step, with the tokens of all its sequences concatenated.

    A sequence may read pages that an earlier sequence of the same batch writes. KV slots past a sequence's last
    position hold stale data, possibly NaN, which must not reach any result. The same is true of slots before a token's
    sliding window, and a page that lies entirely before the window may be any page of that pool.
    """

    tokens: NDArray[np.int32]
    query_start_loc: NDArray[np.int32]  # [sequences + 1]: where each sequence starts in `tokens`, then the total
    start_positions: NDArray[np.int32]  # the position of each sequence's first token in this step
    batch_slots: NDArray[np.int32]  # each sequence's row of `page_tables`
    page_tables: NDArray[np.int32]  # [cache groups, batch slots, pages]; the same array in every batch
    logits_requests: list[LogitsRequest]  # at most one request for each token, in the order of the tokens
    new_pages: list[int] = []  # the flat indexes of `page_tables` that were written since the previous batch
    token_types: NDArray[np.int32] | None = None  # each token's type, which a `CompiledEmbedder` needs
    adapters: NDArray[np.int32] | None = None  # each sequence's LoRA slot, where 0 is none; None if all are 0
    input_embeddings: InputEmbeddings | None = None
    rotary_positions: NDArray[np.int32] | None = None  # M-RoPE positions, [3, tokens]; None means the KV positions
    group_inputs: dict[int, GroupInput] = {}  # the input of each cache group that needs more than page tables
    long_rope: NDArray[np.int32] | None = None  # for each token, 1 for longrope's long frequencies; None if all are 0
    # For each token, how many later tokens belong to the same image. They are all in this batch. None if no token is
    # part of an image, or if `KvShape.bidirectional_image_layers` is empty.
    image_lookahead: NDArray[np.int32] | None = None


class SamplerOutput(Struct):
    tokens: list[int]  # one for each logits request
    # The logprobs of each logits request that asked for them and got a token, keyed by the request's index.
    logprobs: dict[int, TokenLogprob]
    group_outputs: Mapping[int, BufferMisses] = {}  # the output of each cache group that has one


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
    def pools(self) -> Sequence[KvStore]:
        """The KV pool of each cache group. The pages of a cache group without layers have no bytes.

        The pages of a recurrent group are its state slots.

        Under HiSparse, the pages of the device pool and of the host pool hold only latent keys, without index keys.
        """

    def launch(self, batch: Batch) -> PendingSamplerOutput:
        """Starts one step. A CPU backend finishes it before returning, whereas a GPU backend only queues it."""


class Backend(Protocol):
    """Loads a model's weights through `ops`, and compiles the forward pass that is written against them."""

    @property
    def ops(self) -> LiveOps: ...

    @property
    def description(self) -> str:
        """A short description for the log and the info routes, such as "cpu (avx2, 2 threads)"."""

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
        """Returns a new array with a row for each token. A sequence's rows do not depend on the rest of the batch.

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
    """A backend with its own memory and work queue, such as a GPU.

    A step can be launched before the previous step has returned its sampled tokens. `Batch.tokens` and penalty
    histories then hold `PENDING_TOKEN`, which the backend replaces with the last token that it sampled for the batch
    slot.
    """

    def set_activation_dtype(self, dtype: np.dtype[Any]) -> None:
        """Sets the activations' dtype, before any weights are loaded. The default is the first unquantized matrix's."""

    def free_memory(self) -> int: ...

    def spare_memory(self) -> int:
        """Returns the bytes that can be allocated while serving, beyond what steps need."""

    def working_memory(self, forward: Forward, kv: KvShape, limits: Limits) -> int:
        """Returns the bytes to leave free beside the weights and the KV pool, measured by running the largest step."""
