"""Presents the ranks' shards as whole weights, so that weight updates and LoRA need not know about ranks."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Final, cast

import numpy as np
from numpy.typing import NDArray

from headrace.backends.dtypes import widen
from headrace.backends.ops import HostMatrix, LoraWeights, Matrix, Ops, Vector, WeightChange
from headrace.backends.quantized import Quantized, dequantize
from headrace.models.weights.parameters import MatrixParameter, Parameter, VectorParameter
from headrace.models.weights.storage import StorageFormat
from headrace.models.weights.tensors import TensorSource
from headrace.runner.distributed import rpc
from headrace.runner.distributed.op_rules import Unsupported
from headrace.runner.distributed.shard_layout import Shard
from headrace.runner.distributed.worker_group import WorkerGroup

_BUILT_BY_RANKS: Final = "each rank builds its own weights"
_RUN_BY_RANKS: Final = "each rank runs its own forward pass, on ShardOps"


class _Unconverted(StorageFormat, frozen=True):
    """A `StorageFormat` that leaves values as they are. Each rank converts its own shard, as it did at launch."""

    def convert(self, ops: Ops, name: str, values: HostMatrix) -> HostMatrix:
        return values


def gathered_parameters(local: Mapping[str, Parameter], shard: Shard, source: TensorSource) -> dict[str, Parameter]:
    """Returns the unsharded model's parameters, given rank 0's.

    No single rank holds these weights, so the handles are checkpoint names and not backend objects. A vector's handle
    is its name. A matrix may be fused from several checkpoint tensors, so its handle is the list of their names.
    """
    handles: dict[int, list[str]] = {}  # the handle of each gathered matrix, by the id of rank 0's handle
    # Tied weights are one `Parameter` under two names, and they stay one object here.
    gathered: dict[Parameter, Parameter] = {}
    for name, parameter in local.items():
        if parameter in gathered:
            continue
        tensor_slice = shard.slice_of(name)
        shape = tensor_slice.full_shape(parameter.shape) if tensor_slice else parameter.shape
        if isinstance(parameter, VectorParameter):
            gathered[parameter] = VectorParameter(Vector(name), 0, widen(dequantize(source.read(name, shape))).copy())
        else:
            names = handles.setdefault(id(parameter.matrix), [""] * parameter.num_parts)
            names[parameter.part] = name
            storage = _Unconverted(parameter.storage.dtype, parameter.storage.scheme)
            gathered[parameter] = MatrixParameter(
                Matrix(names),
                parameter.part,
                parameter.num_parts,
                (shape[0], shape[1]),
                storage,
                parameter.supports_lora,
            )
    return {name: gathered[parameter] for name, parameter in local.items()}


class _PreparedChange:
    """A `WeightChange` that is prepared on every rank. The ranks discard it when this object is garbage collected."""

    def __init__(self, workers: WorkerGroup, change_id: int) -> None:
        self.change_id = change_id
        self._workers = workers
        weakref.finalize(self, workers.discard_change, change_id)

    def __call__(self) -> None:
        """Applies the change on every rank.

        The message uses the same connection as the steps, so it falls between the same two steps on every rank.
        """
        self._workers.call("steps", lambda _: rpc.ApplyChange(self.change_id))


class GatheredOps:
    """Implements `LiveOps` for the handles that `gathered_parameters` returns.

    A caller passes whole tensors. Each is cut into the ranks' slices, and every rank that holds a slice prepares its
    own change. The returned `WeightChange` applies them on all ranks. Reading gathers the slices again.
    """

    quantize = Unsupported(_BUILT_BY_RANKS)
    matrix = Unsupported(_BUILT_BY_RANKS)
    gated_matrix = Unsupported(_BUILT_BY_RANKS)
    vector = Unsupported(_BUILT_BY_RANKS)
    moe_weights = Unsupported(_BUILT_BY_RANKS)
    rotary = Unsupported(_BUILT_BY_RANKS)

    embed = Unsupported(_RUN_BY_RANKS)
    deepstack_features = Unsupported(_RUN_BY_RANKS)
    rms_norm = Unsupported(_RUN_BY_RANKS)
    qk_norm = Unsupported(_RUN_BY_RANKS)
    scale_by_position = Unsupported(_RUN_BY_RANKS)
    reorder = Unsupported(_RUN_BY_RANKS)
    slice_columns = Unsupported(_RUN_BY_RANKS)
    concat_columns = Unsupported(_RUN_BY_RANKS)
    scale_add = Unsupported(_RUN_BY_RANKS)
    activate = Unsupported(_RUN_BY_RANKS)
    apply_gate = Unsupported(_RUN_BY_RANKS)
    linear = Unsupported(_RUN_BY_RANKS)
    gated_linear = Unsupported(_RUN_BY_RANKS)
    head_linear = Unsupported(_RUN_BY_RANKS)
    fused_moe = Unsupported(_RUN_BY_RANKS)
    soft_cap = Unsupported(_RUN_BY_RANKS)
    rope_store = Unsupported(_RUN_BY_RANKS)
    rope_queries = Unsupported(_RUN_BY_RANKS)
    latent_store = Unsupported(_RUN_BY_RANKS)
    attention = Unsupported(_RUN_BY_RANKS)
    short_conv = Unsupported(_RUN_BY_RANKS)
    gated_delta_net = Unsupported(_RUN_BY_RANKS)
    mamba2 = Unsupported(_RUN_BY_RANKS)
    select_logits_rows = Unsupported(_RUN_BY_RANKS)
    all_reduce = Unsupported(_RUN_BY_RANKS)

    def __init__(self, workers: WorkerGroup, parameters: Mapping[str, Parameter]) -> None:
        self._workers = workers
        self._parameters = parameters
        self._change_ids = count()

    def prepare_matrix_update(self, matrix: Matrix, part: int, values: HostMatrix) -> WeightChange:
        return self._replacement(_names(matrix)[part], values)

    def prepare_vector_update(self, vector: Vector, start: int, values: NDArray[np.float32]) -> WeightChange:
        return self._replacement(cast(str, vector), values)

    def prepare_lora_update(self, matrix: Matrix, slot: int, parts: Sequence[LoraWeights | None]) -> WeightChange:
        def request_for(change: int, shard: Shard) -> rpc.RpcRequest:
            pairs = zip(map(shard.slice_of, _names(matrix)), parts, strict=True)
            local = [tensor_slice.take_lora(pair) if tensor_slice and pair else pair for tensor_slice, pair in pairs]
            return rpc.PrepareLoraUpdate(change, _names(matrix)[0], slot, local)

        return self._prepare(request_for)

    def read_rows(self, matrix: Matrix, part: int, rows: int) -> NDArray[np.float32]:
        name = _names(matrix)[part]
        outputs, inputs = self._parameters[name].shape
        gathered = np.empty((min(rows, outputs), inputs), np.float32)

        def request_for(shard: Shard) -> rpc.RpcRequest | None:
            tensor_slice = shard.slice_of(name)
            if tensor_slice:
                num_rows = len(gathered[tensor_slice.index])
            elif shard.rank == 0:  # Only rank 0 reads a tensor that is not sharded.
                num_rows = len(gathered)
            else:
                return None
            return rpc.ReadRows(name, num_rows) if num_rows else None

        for shard, values in self._workers.call("weights", request_for):
            tensor_slice = shard.slice_of(name)
            gathered[tensor_slice.index if tensor_slice else ...] = values
        return gathered

    def offload(self, matrices: Sequence[Matrix]) -> WeightChange:
        """Offloads all weights, whatever `matrices` names. If one rank fails, the others restore theirs."""
        restore = _PreparedChange(self._workers, next(self._change_ids))
        try:
            self._workers.call("weights", lambda _: rpc.OffloadWeights(restore.change_id))
        except Exception:
            restore()
            raise
        return restore

    def _replacement(self, name: str, values: HostMatrix) -> WeightChange:
        def request_for(change: int, shard: Shard) -> rpc.RpcRequest | None:
            if not shard.holds(name):
                return None
            local = tensor_slice.take(values) if (tensor_slice := shard.slice_of(name)) else values
            if isinstance(local, Quantized):
                return rpc.PrepareWeightUpdate(change, name, quantized=local)
            return rpc.PrepareWeightUpdate(change, name, local)

        return self._prepare(request_for)

    def _prepare(self, request_for: Callable[[int, Shard], rpc.RpcRequest | None]) -> WeightChange:
        change = _PreparedChange(self._workers, next(self._change_ids))
        self._workers.call("weights", lambda shard: request_for(change.change_id, shard))
        return change


def _names(matrix: Matrix) -> list[str]:
    return cast(list[str], matrix)
