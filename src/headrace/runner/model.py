"""A model in memory, as the engine and its plugins see it."""

from collections.abc import Callable, Sequence
from typing import Final

from headrace.backends.backend import Accelerator, Backend
from headrace.backends.ops import LiveOps, WeightChange
from headrace.core.info import EngineInfo
from headrace.core.kv_store import KvStore
from headrace.core.multimodal import MultiModalItem
from headrace.core.step import LaunchedStep, StepPlan, StepRunner
from headrace.models.config import ModelConfig
from headrace.models.loading.fingerprint import fingerprint
from headrace.models.loading.parameters import MatrixParameter
from headrace.models.loading.weights import Weights
from headrace.runner.host import available_memory, trim_heap
from headrace.runner.model_runner import ModelRunner
from headrace.runner.provenance import Provenance

Compile = Callable[[], StepRunner]


class LoadedModel:
    """A `StepRunner` whose program can be dropped and compiled again, while no step runs."""

    def __init__(
        self, config: ModelConfig, backend: Backend, weights: Weights, info: EngineInfo, compile_runner: Compile
    ) -> None:
        self.config: Final = config
        self.backend: Final = backend
        self.ops: LiveOps = backend.ops  # for the handles in `weights.held`
        self.weights: Final = weights
        self.info: Final = info
        self.provenance: Final = Provenance(info.provenance, weights.held)
        self.after_update: list[Callable[[], None]] = []  # called while the weights are present and cannot change
        self._compile = compile_runner
        self._runner: StepRunner | None = compile_runner()
        self.max_in_flight: Final = self._runner.max_in_flight

    @property
    def pools(self) -> Sequence[KvStore]:
        """By layer group. Not to be kept, or they would outlive their program."""
        assert isinstance(self._runner, ModelRunner)
        return self._runner.pools

    def launch(self, plan: StepPlan) -> LaunchedStep:
        assert self._runner is not None
        return self._runner.launch(plan)

    def has_encoded(self, mm_items: Sequence[MultiModalItem], epoch: int) -> bool:
        assert isinstance(self._runner, ModelRunner) and self._runner.images
        return self._runner.images.mm_items.has(mm_items, epoch)

    def fingerprint(self) -> str:
        return fingerprint(self.weights, self.ops)

    def spare_memory(self) -> int:
        """The bytes that more weights can take while serving goes on."""
        return self.backend.spare_memory() if isinstance(self.backend, Accelerator) else available_memory()

    def return_freed_memory(self) -> None:
        """Allocators keep what is freed for their own later use."""
        trim_heap()
        if isinstance(self.backend, Accelerator):
            self.backend.free_memory()

    def stow(self) -> WeightChange:
        """Give the weights' memory back, and return what restores them."""
        matrices = {
            id(held.matrix): held.matrix for held in self.weights.held.values() if isinstance(held, MatrixParameter)
        }
        return self.ops.stow(list(matrices.values()))

    def drop_program(self) -> None:
        """Its KV pool, buffers and graphs go with it."""
        self._runner = None

    def restore_program(self) -> None:
        self._runner = self._runner or self._compile()
