"""Presents a model that is sharded over several ranks as one `LoadedModel`."""

from collections.abc import Sequence
from copy import copy
from typing import Final

import numpy as np
from msgspec.structs import replace

from headrace.core.info import EngineInfo
from headrace.core.kv_store import KvLayout, KvStore, PageBytes
from headrace.core.multimodal import MultiModalItem
from headrace.core.step import LaunchedStep, StepPlan
from headrace.models.loading.checkpoint import Checkpoint
from headrace.runner.distributed import rpc
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.gathered_ops import GatheredOps, gathered_parameters
from headrace.runner.distributed.plan_broadcast import PlanEncoder
from headrace.runner.distributed.worker_group import WorkerGroup
from headrace.runner.model import LoadedModel


class _BroadcastRunner:
    """A `StepRunner` that runs each plan on all ranks. Only rank 0 has logits, so its result is the step's."""

    def __init__(self, local: LoadedModel, workers: WorkerGroup, monitor: FailureMonitor) -> None:
        self.max_in_flight: Final = local.max_in_flight
        self._local = local
        self._workers = workers
        self._monitor = monitor
        self._plan_encoder = PlanEncoder()

    def launch(self, plan: StepPlan) -> LaunchedStep:
        with self._monitor.guard():
            self._workers.broadcast("steps", rpc.RunStep(list(map(self._plan_encoder.strip, plan.scheduled_reqs))))
            return self._local.launch(plan)


class _GatheredKvStore:
    """A `KvStore` that joins the KV heads of all ranks into whole pages.

    Pages therefore look the same for any `--tp-size`, and a prefill worker may use another size than its decode worker.
    """

    def __init__(self, workers: WorkerGroup, group: int, local: KvLayout) -> None:
        cache_group = workers.shards[0].full_model.cache_groups()[group]
        self.layout: Final = replace(local, heads=cache_group.heads.kv)
        self._heads = [shard.cached_heads(cache_group) for shard in workers.shards]  # by rank
        self._workers = workers
        self._group = group

    def read(self, pages: Sequence[int], tokens: int) -> PageBytes:
        gathered = np.empty((len(pages), self.layout.heads, self.layout.head_bytes), np.uint8)
        for shard, part in self._workers.call("pages", lambda _: rpc.ReadPages(self._group, list(pages), tokens)):
            gathered[:, self._heads[shard.rank]] = part
        return gathered

    def write(self, pages: Sequence[int], data: PageBytes) -> None:
        self._workers.call(
            "pages",
            lambda shard: rpc.WritePages(self._group, list(pages), data.take(self._heads[shard.rank], axis=1)),
        )


class TensorParallelModel(LoadedModel):
    """A `LoadedModel` that forwards each step, weight change and KV copy to all ranks.

    Its parameters and KV pools have the shapes of the unsharded model, so plugins need not know about ranks. `local` is
    rank 0's shard, and `infos` holds the `EngineInfo` of every rank.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        local: LoadedModel,
        infos: Sequence[EngineInfo],
        workers: WorkerGroup,
        monitor: FailureMonitor,
    ) -> None:
        weights = copy(local.weights)
        weights.parameters = gathered_parameters(local.weights.parameters, workers.shards[0], checkpoint.open_tensors())
        info = replace(
            local.info,
            model=replace(local.info.model, weight_bytes=sum(each.model.weight_bytes for each in infos)),
            accelerator=f"{len(infos)} x {local.info.accelerator}",
            kv_bytes=sum(each.kv_bytes for each in infos),
            provenance="".join(each.provenance for each in infos),
        )
        super().__init__(
            checkpoint.config, local.backend, weights, info, lambda: _BroadcastRunner(local, workers, monitor)
        )
        self.ops = GatheredOps(workers, weights.parameters)
        self._local = local
        self._workers = workers

    @property
    def pools(self) -> Sequence[KvStore]:
        return [_GatheredKvStore(self._workers, group, pool.layout) for group, pool in enumerate(self._local.pools)]

    def has_encoded(self, mm_items: Sequence[MultiModalItem], epoch: int) -> bool:
        return self._local.has_encoded(mm_items, epoch)

    def spare_memory(self) -> int:
        """Estimates the spare memory of all ranks from rank 0's. A rank with less fails when it prepares a change."""
        return self._local.spare_memory() * (len(self._workers.shards) if self.info.device == "cuda" else 1)

    def return_freed_memory(self) -> None:
        self._workers.call("weights", lambda _: rpc.ReturnFreedMemory())

    def drop_compiled_model(self) -> None:
        super().drop_compiled_model()
        self._workers.call("steps", lambda _: rpc.DropCompiledModel())

    def restore_compiled_model(self) -> None:
        self._workers.call("steps", lambda _: rpc.RestoreCompiledModel())
        super().restore_compiled_model()
