"""The operations of one tensor-parallel rank, which add an all-reduce after every row-parallel weight.

A column-parallel weight is split by outputs, so each rank computes its own heads or MLP units. A row-parallel weight
is split by inputs, so each rank computes a partial sum of every output.
"""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple, cast

from msgspec.structs import replace

from headrace.backends.ops import (
    AllReduceFn,
    Context,
    Expert,
    ExpertActivation,
    GatedActivation,
    Matrix,
    MoeRouting,
    MoeWeights,
    Norm,
    NormShard,
    Ops,
    Tensor,
    Vector,
)
from headrace.models.weights.parameters import MatrixParameter, Parameter
from headrace.runner.distributed.op_rules import RankLocal, Unsupported
from headrace.runner.distributed.shard_layout import Shard

_ENCODER_ONLY: Final = "encoders are not sharded"


class _ShardedMoe(NamedTuple):
    """What a `MoeWeights` handle of `ShardOps` holds."""

    local: MoeWeights
    is_row_parallel: bool


class ShardOps:
    """Declares how every operation shards. Nothing is forwarded by default, so a new operation must be added here.

    `parameters` holds the rank's parameters by checkpoint name, and may still grow while the model is built.
    """

    # These create, change or read the rank's own slice of a weight.
    quantize = RankLocal()
    matrix = RankLocal()
    gated_matrix = RankLocal()
    vector = RankLocal()
    rotary = RankLocal()
    prepare_matrix_update = RankLocal()
    prepare_vector_update = RankLocal()
    prepare_lora_update = RankLocal()
    read_rows = RankLocal()
    offload = RankLocal()

    # These reduce over a whole row, so their input must be replicated. Every rank computes the same result.
    rms_norm = RankLocal()
    layer_norm = RankLocal()
    pool = RankLocal()

    # These are elementwise, or pick rows or columns of what the rank holds.
    activate = RankLocal()
    apply_gate = RankLocal()
    scale_add = RankLocal()
    slice_columns = RankLocal()
    concat_columns = RankLocal()
    clamp = RankLocal()
    scale_by_position = RankLocal()
    soft_cap = RankLocal()
    reorder = RankLocal()
    select_logits_rows = RankLocal()

    # These treat each head on its own, and run on the rank's heads. Latent keys and the indexer are replicated.
    head_linear = RankLocal()
    rope_store = RankLocal()
    rope_queries = RankLocal()
    latent_store = RankLocal()
    attention = RankLocal()
    bidirectional_attention = RankLocal()
    sparse_attention = RankLocal()

    # These treat each group of heads on its own, gated norm included, and run on the rank's groups.
    short_conv = RankLocal()
    gated_delta_net = RankLocal()
    mamba2 = RankLocal()

    input_embeddings = Unsupported(_ENCODER_ONLY)
    relative_attention = Unsupported(_ENCODER_ONLY)
    add_embedding = Unsupported(_ENCODER_ONLY)
    all_reduce = Unsupported("a model leaves all-reduces to ShardOps")

    def __init__(
        self, local_ops: Ops, shard: Shard, parameters: Mapping[str, Parameter], reduce_fn: AllReduceFn
    ) -> None:
        self.local_ops: Final = local_ops
        self._shard = shard
        self._parameters = parameters
        self._reduce_fn = reduce_fn
        self._row_parallel: dict[int, bool] = {}  # whether each matrix is row-parallel, by the id of its handle

    def embed(self, context: Context, table: Matrix, scale: float = 1.0, image_token: int | None = None) -> Tensor:
        """Gives every rank the token embeddings that rank 0 looks up.

        The other ranks' embedding tables are all zeros, so the all-reduce's sum equals rank 0's result, and those ranks
        need not know the tokens.
        """
        return self.local_ops.all_reduce(self.local_ops.embed(context, table, scale, image_token), self._reduce_fn)

    def deepstack_features(self, context: Context, level: int, width: int) -> Tensor:
        """Gives every rank the features of rank 0. Only rank 0 encodes images, so the other ranks' are zeros."""
        return self.local_ops.all_reduce(self.local_ops.deepstack_features(context, level, width), self._reduce_fn)

    def qk_norm(self, qkv: Tensor, query_norm: Norm, key_norm: Norm, shard: NormShard | None = None) -> Tensor:
        """Normalizes the rank's own heads, after an all-reduce of two sums of squares for each token."""
        heads = self._shard.full_model.heads
        # A KV head that several ranks hold must count only once in the total.
        keys_width = heads.kv * heads.size * self._shard.kv_replicas(heads)
        shard = NormShard(self._reduce_fn, 1 / (heads.query * heads.size), 1 / keys_width)
        return self.local_ops.qk_norm(qkv, query_norm, key_norm, shard)

    def linear(self, x: Tensor, weight: Matrix, bias: Vector | None = None, residual: Tensor | None = None) -> Tensor:
        """Applies a weight, and all-reduces the output if the weight is row-parallel.

        The bias and the residual must then be added only once. Rank 0 alone adds the bias, and the residual is added
        after the all-reduce.
        """
        if not self._is_row_parallel(weight):
            return self.local_ops.linear(x, weight, bias, residual)
        partial_sum = self.local_ops.linear(x, weight, None if self._shard.rank else bias)
        return self.local_ops.all_reduce(partial_sum, self._reduce_fn, residual)

    def gated_linear(
        self, x: Tensor, weight: Matrix, activation: GatedActivation, bias: Vector | None = None
    ) -> Tensor:
        if self._is_row_parallel(weight):
            raise NotImplementedError("a gated weight cannot be row-parallel: its activation would see partial sums")
        return self.local_ops.gated_linear(x, weight, activation, bias)

    def moe_weights(self, experts: Sequence[Expert], routing: MoeRouting, activation: ExpertActivation) -> MoeWeights:
        """Keeps the biases of row-parallel down projections on rank 0 only, so that the all-reduce adds them once."""
        is_row_parallel = self._is_row_parallel(experts[0].down)
        if is_row_parallel and self._shard.rank:
            experts = [replace(expert, down_bias=None) for expert in experts]
        return MoeWeights(_ShardedMoe(self.local_ops.moe_weights(experts, routing, activation), is_row_parallel))

    def fused_moe(self, x: Tensor, logits: Tensor, weights: MoeWeights, residual: Tensor | None = None) -> Tensor:
        """Runs the rank's slice of each expert. The router is replicated, so every rank chooses the same experts."""
        local, is_row_parallel = cast(_ShardedMoe, weights)
        if not is_row_parallel:
            return self.local_ops.fused_moe(x, logits, local, residual)
        return self.local_ops.all_reduce(self.local_ops.fused_moe(x, logits, local), self._reduce_fn, residual)

    def _is_row_parallel(self, weight: Matrix) -> bool:
        """Raises `KeyError` for a matrix that is not a parameter, since nothing says how it is split."""
        if id(weight) not in self._row_parallel:
            self._row_parallel = {
                id(parameter.matrix): self._shard.is_row_parallel(name)
                for name, parameter in self._parameters.items()
                if isinstance(parameter, MatrixParameter)
            }
        return self._row_parallel[id(weight)]
