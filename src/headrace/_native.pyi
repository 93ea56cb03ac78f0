"""The native part of the `cpu` backend. An argument that is out of range or has the wrong shape raises `ValueError`.

Each class binds a C++ type, which the headers in native/runtime and native/kernels document. The classes from `Embed`
to `MeanRows` describe the operations of a forward pass. Creating one computes nothing: a `CompiledModel` or a
`CompiledEmbedder` takes a list of operations, and runs them in each step.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Bytes: TypeAlias = NDArray[np.uint8]

def instruction_sets() -> list[str]: ...

class Format(Enum):
    bfloat16 = ...
    float16 = ...
    float32 = ...
    int8 = ...
    int6 = ...
    int5 = ...
    int4 = ...
    int5_offset = ...
    int4_offset = ...
    int8_a16 = ...
    int4_a16 = ...
    int4_offset_a16 = ...
    mxfp4 = ...
    fp8 = ...
    fp8_by_32 = ...
    q2_k = ...
    q3_k = ...
    iq4_xs = ...
    iq4_nl = ...
    gguf_mxfp4 = ...
    nvfp4 = ...
    iq2_xxs = ...
    iq2 = ...
    iq3_xxs = ...
    iq3_s = ...

class RowKind(Enum):
    tokens = ...
    logits = ...

class GatedActivation(Enum):
    none = ...
    silu = ...
    gelu_tanh = ...
    clamped = ...

class UngatedActivation(Enum):
    gelu = ...
    gelu_tanh = ...
    quick_gelu = ...
    tanh = ...
    sigmoid = ...
    silu = ...
    relu2 = ...
    identity = ...

class MoeScoring(Enum):
    softmax = ...
    sigmoid = ...

class TokenProperty(Enum):
    position = ...
    type = ...

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def quantize(
        self,
        format: Format,
        values: _Bytes,
        to: Format,
        codes: _Bytes,
        scales: NDArray[np.uint16],
        offsets: NDArray[np.uint16],
        /,
    ) -> None: ...

class Codebook:
    def __init__(self, magnitudes: _Bytes, /) -> None: ...

class PackedWeight:
    @overload
    def __init__(
        self,
        device: Device,
        format: Format,
        inputs: int,
        codes: _Bytes,
        signs: _Bytes | None,
        factors: _Bytes,
        scales: _Bytes,
        offsets: _Bytes | None,
        codebook: Codebook | None,
        /,
    ) -> None: ...
    @overload
    def __init__(
        self, device: Device, format: Format, values: _Bytes, scales: _Bytes | None, offsets: _Bytes | None, /
    ) -> None: ...
    @property
    def format(self) -> Format: ...
    @property
    def outputs(self) -> int: ...
    def read_rows(self, into: NDArray[np.float32], /) -> None: ...
    def memory(self) -> memoryview:
        """Returns a view of the packed bytes, valid until the memory is freed or the weight is swapped."""
    def free_memory(self) -> None: ...
    def allocate_memory(self, device: Device, /) -> None: ...

class LoraPair:
    def __init__(self, lora_a: PackedWeight, lora_b: PackedWeight, /) -> None: ...

class Matrix:
    def __init__(self, parts: Sequence[PackedWeight], gated: bool, /) -> None: ...
    def swap_part(self, index: int, other: PackedWeight, /) -> None: ...
    def set_adapter(self, slot: int, adapter: Sequence[LoraPair | None], /) -> None: ...
    @property
    def parts(self) -> list[PackedWeight]: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class Vector:
    def __init__(self, values: NDArray[np.float32], /) -> None: ...
    def assign(self, start: int, values: NDArray[np.float32], /) -> None: ...
    def __len__(self) -> int: ...

class Buffer:
    def __init__(self, capacity: int, width: int, row_kind: RowKind, /) -> None: ...

class HeadShape:
    def __init__(self, query: int, kv: int, size: int, latent: int, /) -> None: ...

class KvPool:
    def __init__(self, layers: int, heads: HeadShape, pages: int, int8: bool, window: int, /) -> None: ...
    @property
    def head_bytes(self) -> int: ...
    def read(self, pages: NDArray[np.int32], tokens: int, into: NDArray[np.uint8], /) -> None: ...
    def write(self, pages: NDArray[np.int32], data: NDArray[np.uint8], /) -> None: ...

class Indexer:
    def __init__(self, heads: int, size: int, top_k: int, /) -> None: ...

class SparseKv:
    """The KV of sparse attention.

    `latent`, `index` and `device` each return a view of one pool, shaped `[pages, layers, slots of a page, bytes]`.
    """

    def __init__(
        self,
        layers: int,
        heads: HeadShape,
        indexer: Indexer,
        group: int,
        pages: int,
        device_group: int,
        device_pages: int,
        buffer: int,
        /,
    ) -> None: ...
    def latent(self) -> NDArray[np.uint8]: ...
    def index(self) -> NDArray[np.uint8]: ...
    def device(self) -> NDArray[np.uint8]: ...
    def take_misses(self) -> int: ...

class RecurrentKind(Enum):
    short_conv = ...
    gated_delta_net = ...
    mamba2 = ...

class StateShape:
    def __init__(
        self, kind: RecurrentKind, groups: int, heads: int, key_size: int, value_size: int, conv_kernel: int, /
    ) -> None: ...

class StatePool:
    def __init__(
        self, cache_group: int, layers: int, shape: StateShape, slots: int, batch_slots: int, max_drafts: int, /
    ) -> None: ...
    def slots(self) -> NDArray[np.uint8]:
        """Returns a view of the state slots, shaped `[slots, groups of heads, bytes]`."""

class Workspace:
    def __init__(
        self,
        device: Device,
        pools: Sequence[KvPool],
        max_tokens: int,
        sparse: SparseKv | None,
        recurrent: StatePool | None,
        /,
    ) -> None: ...

class KvLayer:
    def __init__(self, group: int, index: int, /) -> None: ...

class Norm:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, weight: Vector, eps: float, /) -> None: ...

class Embed:
    def __init__(self, table: Matrix | None, scale: float, image_token: int | None, output: Buffer, /) -> None: ...

class DeepStackFeatures:
    def __init__(self, level: int, output: Buffer, /) -> None: ...

class AddEmbedding:
    def __init__(self, input: Buffer, table: Matrix, by: TokenProperty, output: Buffer, /) -> None: ...

class RmsNorm:
    def __init__(self, input: Buffer, norm: Norm, residual: Buffer | None, output: Buffer, /) -> None: ...

class Reorder:
    def __init__(self, input: Buffer, order: Vector, output: Buffer, /) -> None: ...

class LayerNorm:
    def __init__(self, input: Buffer, norm: Norm, bias: Vector, output: Buffer, /) -> None: ...

class Activate:
    def __init__(self, input: Buffer, activation: UngatedActivation, output: Buffer, /) -> None: ...

class ApplyGate:
    def __init__(self, gate: Buffer, input: Buffer, activation: UngatedActivation, output: Buffer, /) -> None: ...

class ScaleAdd:
    def __init__(self, input: Buffer, scale: Vector, residual: Buffer | None, output: Buffer, /) -> None: ...

class Clamp:
    def __init__(self, input: Buffer, bounds: Vector, output: Buffer, /) -> None: ...

class SliceColumns:
    def __init__(self, input: Buffer, start: int, output: Buffer, /) -> None: ...

class ConcatColumns:
    def __init__(self, parts: Sequence[Buffer], output: Buffer, /) -> None: ...

class Linear:
    def __init__(
        self,
        input: Buffer,
        weight: Matrix,
        activation: GatedActivation,
        bias: Vector | None,
        residual: Buffer | None,
        output: Buffer,
        /,
    ) -> None: ...

class HeadLinear:
    def __init__(self, input: Buffer, weight: Matrix, output: Buffer, /) -> None: ...

class MoeRouting:
    def __init__(
        self,
        top_k: int,
        scoring: MoeScoring,
        renormalize: bool,
        scale: float,
        bias: Vector | None,
        num_groups: int,
        top_k_groups: int,
        expert_scales: Vector | None,
        /,
    ) -> None: ...

class Expert:
    def __init__(self, up: Matrix, down: Matrix, up_bias: Vector | None, down_bias: Vector | None, /) -> None: ...

class MoeWeights:
    def __init__(
        self, experts: Sequence[Expert], routing: MoeRouting, activation: GatedActivation | UngatedActivation, /
    ) -> None: ...

class FusedMoe:
    def __init__(
        self, input: Buffer, logits: Buffer, weights: MoeWeights, residual: Buffer | None, output: Buffer, /
    ) -> None: ...

class RopeCosSin:
    def __init__(self, frequencies: Vector, scale: float, axes: Sequence[int], output: Buffer, /) -> None: ...

class RopeStore:
    def __init__(
        self,
        input: Buffer,
        key: Buffer | None,
        cos_sin: Buffer,
        layer: KvLayer,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm,
        queries_only: bool,
        output: Buffer,
        /,
    ) -> None: ...

class QkNorm:
    def __init__(
        self,
        input: Buffer,
        query_norm: Norm,
        key_norm: Norm,
        query_factor: float,
        key_factor: float,
        reduce: Callable[[memoryview], None] | None,
        output: Buffer,
        /,
    ) -> None: ...

class ScaleByPosition:
    def __init__(self, input: Buffer, beta: float, period: int, output: Buffer, /) -> None: ...

class DistanceRule:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, max_distance: int, bias: Vector | None, buckets: Sequence[int], /) -> None: ...

class Attention:
    def __init__(
        self,
        queries: Buffer,
        layer: KvLayer,
        scale: float,
        cap: float,
        sinks: Vector | None,
        lookahead_block: int,
        bidirectional_images: bool,
        distance: DistanceRule,
        output: Buffer,
        /,
    ) -> None: ...

class SparseRopeStore:
    def __init__(
        self, queries: Buffer, key: Buffer, cos_sin: Buffer, layer: int, norm: Norm, output: Buffer, /
    ) -> None: ...

class SparseAttention:
    def __init__(
        self, index_queries: Buffer, index_weights: Buffer, queries: Buffer, layer: int, scale: float, output: Buffer, /
    ) -> None: ...

class Recurrent:
    def __init__(
        self,
        input: Buffer,
        ba: Buffer | None,
        layer: int,
        conv_weight: Vector,
        conv_bias: Vector | None,
        a_log: Vector | None,
        dt_bias: Vector | None,
        skip: Vector | None,
        norm: Norm,
        min_dt: float,
        max_dt: float,
        output: Buffer,
        /,
    ) -> None: ...

class SelectLogitsRows:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

class AllReduce:
    def __init__(
        self, input: Buffer, reduce: Callable[[memoryview], None], residual: Buffer | None, output: Buffer, /
    ) -> None:
        """`reduce` must sum float32 rows over all ranks, in place. Its argument is valid only until it returns."""

class MeanRows:
    def __init__(self, input: Buffer, output: Buffer, /) -> None: ...

_EmbeddingOperation: TypeAlias = AddEmbedding | DeepStackFeatures | LayerNorm | MeanRows
_ElementwiseOperation: TypeAlias = Activate | ApplyGate | ScaleAdd | Clamp | SliceColumns | ConcatColumns
_RowOperation: TypeAlias = Embed | RmsNorm | Reorder | Linear | HeadLinear | FusedMoe | SelectLogitsRows | AllReduce
_Operation: TypeAlias = (
    _RowOperation
    | _ElementwiseOperation
    | RopeCosSin
    | QkNorm
    | ScaleByPosition
    | RopeStore
    | Attention
    | SparseRopeStore
    | SparseAttention
    | Recurrent
    | _EmbeddingOperation
)
# The index of the logits request, the token's logprob, the top logprobs, and the logprobs of the requested tokens.
_Logprobs: TypeAlias = tuple[int, float, list[tuple[int, float]], list[float]]

class CompiledModel:
    def __init__(
        self,
        workspace: Workspace,
        body: Sequence[_Operation],
        hidden: Buffer,
        head: Matrix,
        bias: Vector | None,
        cap: float,
        /,
    ) -> None: ...
    def run(self, batch: object, /) -> tuple[list[int], list[_Logprobs]]:
        """Runs a `Batch` without the GIL. Returns a token for each logits request, and the requested logprobs."""

class CompiledEmbedder:
    def __init__(self, workspace: Workspace, body: Sequence[_Operation], result: Buffer, /) -> None: ...
    @property
    def width(self) -> int: ...
    def run(self, batch: object, logits_indices: NDArray[np.int32], into: NDArray[np.float32], /) -> None:
        """Runs a `Batch` without the GIL, with the tokens at `logits_indices` as logits rows, and fills `into`."""
