"""How much of a model one process loads."""

from typing import Final

from headrace.backends.ops import Ops
from headrace.core.info import Limits
from headrace.models.loading.checkpoint import Checkpoint


class ShardSpec:
    """All of it. A rank overrides each of these."""

    def checkpoint(self, whole: Checkpoint) -> Checkpoint:
        return whole

    def ops(self, ops: Ops) -> Ops:
        return ops

    def host_memory(self, available: int) -> int:
        return available

    def agree(self, limits: Limits) -> Limits:
        """The limits under which every part of the model runs."""
        return limits


WHOLE: Final = ShardSpec()
