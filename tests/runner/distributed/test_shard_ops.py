"""Every operation declares how it shards, and an all-reduce follows from how the weight is split."""

import inspect
from typing import Protocol
from unittest.mock import Mock, sentinel

import numpy as np
import pytest

from headrace.backends import ops as protocols
from headrace.backends.ops import Expert, MoeRouting
from headrace.models.loading.checkpoint import open_checkpoint
from headrace.models.weights.parameters import MatrixParameter
from headrace.models.weights.storage import StorageFormat
from headrace.runner.distributed.gathered_ops import GatheredOps
from headrace.runner.distributed.shard_layout import split_model
from headrace.runner.distributed.shard_ops import ShardOps
from tests.runner.distributed.rig import node_args


def public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_every_operation_of_the_protocols_is_declared():
    classes = [cls for _, cls in inspect.getmembers(protocols, inspect.isclass) if Protocol in cls.__bases__]
    assert protocols.Ops in classes
    assert public_names(ShardOps) == set().union(*map(public_names, classes))
    assert public_names(GatheredOps) == public_names(protocols.LiveOps)


@pytest.mark.parametrize("cls", [ShardOps, GatheredOps])
def test_an_undeclared_operation_is_not_forwarded(cls):
    assert not hasattr(cls, "__getattr__")


def test_an_unsupported_operation_says_why():
    with pytest.raises(NotImplementedError, match=r"ShardOps\.add_embedding .* encoders are not sharded"):
        ShardOps(Mock(), None, {}, None).add_embedding()


@pytest.fixture
def shard_ops(folders):
    """Returns a rank's `ShardOps` over a mock backend. `sentinel.weight` is the weight of `module`."""

    def build(rank, module):
        shard = split_model(open_checkpoint(node_args(folders[0], 1)).config.architecture, 2)[rank]
        parameter = MatrixParameter(sentinel.weight, 0, 1, (1, 1), StorageFormat(np.dtype(np.float16)))
        return ShardOps(Mock(), shard, {f"model.layers.0.{module}.weight": parameter}, sentinel.reduce)

    return build


@pytest.mark.parametrize("residual", [None, sentinel.residual])
@pytest.mark.parametrize(("rank", "bias"), [(0, sentinel.bias), (1, None)])
@pytest.mark.parametrize("module", ["self_attn.o_proj", "mlp.down_proj"])
def test_a_row_parallel_linear_is_reduced_with_or_without_a_residual(shard_ops, module, rank, bias, residual):
    ops = shard_ops(rank, module)
    local, result = ops.local_ops, ops.linear(sentinel.x, sentinel.weight, sentinel.bias, residual)
    local.linear.assert_called_once_with(sentinel.x, sentinel.weight, bias)
    local.all_reduce.assert_called_once_with(local.linear.return_value, sentinel.reduce, residual)
    assert result is local.all_reduce.return_value


@pytest.mark.parametrize("module", ["self_attn.q_proj", "mlp.gate"], ids=["column-parallel", "replicated"])
def test_a_residual_does_not_make_another_linear_reduce(shard_ops, module):
    ops, arguments = shard_ops(1, module), (sentinel.x, sentinel.weight, sentinel.bias, sentinel.residual)
    assert ops.linear(*arguments) is ops.local_ops.linear.return_value
    ops.local_ops.linear.assert_called_once_with(*arguments)


@pytest.mark.parametrize(("module", "reduced"), [("mlp.experts.0.down_proj", True), ("mlp.unsharded", False)])
def test_experts_are_reduced_only_if_their_down_projections_are_row_parallel(shard_ops, module, reduced):
    ops = shard_ops(1, module)
    moe = ops.moe_weights([Expert(sentinel.up, sentinel.weight, None, sentinel.bias)], MoeRouting(1), "silu")
    ops.fused_moe(sentinel.x, sentinel.logits, moe, sentinel.residual)
    (expert,) = ops.local_ops.moe_weights.call_args.args[0]
    assert (ops.local_ops.all_reduce.called, expert.down_bias is None) == (reduced, reduced)


def test_a_weight_whose_split_is_unknown_or_unusable_is_refused(shard_ops):
    ops = shard_ops(0, "mlp.down_proj")
    with pytest.raises(KeyError):
        ops.linear(sentinel.x, sentinel.other)
    with pytest.raises(NotImplementedError, match="row-parallel"):
        ops.gated_linear(sentinel.x, sentinel.weight, "silu")
