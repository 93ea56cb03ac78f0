"""Hooks that let a tensor-parallel rank load only its shard of a model."""

from collections.abc import Mapping
from typing import Final

from headrace.backends.ops import Ops
from headrace.core.info import Limits
from headrace.models.loading.checkpoint import Checkpoint
from headrace.models.weights.parameters import Parameter


class ShardSpec:
    """The default hooks, which load the whole model. A tensor-parallel rank's subclass overrides every method."""

    @property
    def embeds_inputs(self) -> bool:
        """Whether this shard is the one that embeds the tokens and encodes the images."""
        return True

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def ops(self, ops: Ops, parameters: Mapping[str, Parameter]) -> Ops:
        """Returns the operations to build the model with. `parameters` is filled in as the weights load."""
        return ops

    def host_memory(self, available: int) -> int:
        return available

    def agree_on_limits(self, limits: Limits) -> Limits:
        """Returns the limits that every shard of the model will run with, given this shard's own."""
        return limits


UNSHARDED: Final = ShardSpec()
