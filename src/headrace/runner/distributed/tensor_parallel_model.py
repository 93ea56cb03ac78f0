"""A model over several ranks, as the engine and its plugins see it."""

from collections.abc import Sequence
from copy import copy
from typing import Final, cast

import numpy as np
from msgspec.structs import replace

from headrace.backends.ops import LiveOps
from headrace.core.info import EngineInfo
from headrace.core.kv_store import KvLayout, KvStore, PageBytes
from headrace.core.step import LaunchedStep, StepPlan
from headrace.models.loading.checkpoint import Checkpoint
from headrace.runner.distributed import rpc
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.gathered_ops import GatheredOps, whole_held
from headrace.runner.distributed.plan_broadcast import Outliner
from headrace.runner.distributed.worker_group import WorkerGroup
from headrace.runner.model import LoadedModel


class _Runner:
    """A `StepRunner`. Rank 0 alone has logits, so its result is the step's."""

    def __init__(self, own: LoadedModel, workers: WorkerGroup, fuse: FailureMonitor) -> None:
        self.max_in_flight: Final = own.max_in_flight
        self._own = own
        self._workers = workers
        self._fuse = fuse
        self._outliner = Outliner()

    def launch(self, plan: StepPlan) -> LaunchedStep:
        with self._fuse.guard():
            self._workers.tell("steps", rpc.Run(list(map(self._outliner.outline, plan.scheduled_reqs))))
            return self._own.launch(plan)


class _Pages:
    """A `KvStore` with every rank's heads, so that a peer may have another number of ranks."""

    def __init__(self, workers: WorkerGroup, group: int, own: KvLayout) -> None:
        self.layout: Final = replace(own, heads=workers.shards[0].whole.heads.kv)
        self._workers = workers
        self._group = group

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        whole = np.empty((len(pages), self.layout.heads, self.layout.head_bytes), np.uint8)
        for shard, part in self._workers.ask("pages", lambda _: rpc.ReadPages(self._group, list(pages), tokens)):
            whole[:, shard.kv] = part
        return whole

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self._workers.ask("pages", lambda shard: rpc.WritePages(self._group, list(pages), data.take(shard.kv, axis=1)))


class TensorParallelModel(LoadedModel):
    """`own` is rank 0's shard, and `infos` has every rank's."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        own: LoadedModel,
        infos: Sequence[EngineInfo],
        workers: WorkerGroup,
        fuse: FailureMonitor,
    ) -> None:
        weights = copy(own.weights)
        weights.held = whole_held(own.weights.held, workers.shards[0], checkpoint.open_tensors())
        info = replace(
            own.info,
            model=replace(own.info.model, weight_bytes=sum(each.model.weight_bytes for each in infos)),
            accelerator=f"{len(infos)} x {own.info.accelerator}",
            kv_bytes=sum(each.kv_bytes for each in infos),
            provenance="".join(each.provenance for each in infos),
        )
        super().__init__(checkpoint.config, own.backend, weights, info, lambda: _Runner(own, workers, fuse))
        self.ops = cast(LiveOps, GatheredOps(workers, weights.held))
        self._own = own
        self._workers = workers

    @property
    def pools(self) -> Sequence[KvStore]:
        return [_Pages(self._workers, group, pool.layout) for group, pool in enumerate(self._own.pools)]

    def spare_memory(self) -> int:
        """Each rank has a GPU of its own. One that lacks its part says so when a change is prepared."""
        return self._own.spare_memory() * (len(self._workers.shards) if self.info.device == "cuda" else 1)

    def return_freed_memory(self) -> None:
        self._workers.ask("weights", lambda _: rpc.ReturnMemory())

    def drop_program(self) -> None:
        super().drop_program()
        self._workers.ask("steps", lambda _: rpc.DropProgram())

    def restore_program(self) -> None:
        self._workers.ask("steps", lambda _: rpc.RestoreProgram())
        super().restore_program()
