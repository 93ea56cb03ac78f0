"""A loaded model: the engine's and the plugins' interface to its weights, KV pools and runner."""

from collections.abc import Callable, Sequence
from typing import Final

from headrace.backends.backend import Accelerator, Backend
from headrace.backends.ops import LiveOps, WeightChange
from headrace.core.info import EngineInfo
from headrace.core.kv_store import KvStore
from headrace.core.multimodal import MultiModalItem
from headrace.core.step import LaunchedStep, StepPlan, StepRunner
from headrace.models.config import ModelConfig
from headrace.models.weights.fingerprint import fingerprint
from headrace.models.weights.loader import Weights
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.host import available_memory, trim_heap
from headrace.runner.model_runner import ModelRunner
from headrace.runner.provenance import Provenance

CompileRunner = Callable[[], StepRunner]


class LoadedModel:
    """Holds a model's weights, and the runner that is compiled from them.

    The engine uses it as a `StepRunner`, and `launch` forwards to a `ModelRunner` or an `EmbeddingRunner`. Plugins use
    it to update the weights, to copy KV pages, to look up the encoder cache and to see how much memory is spare. While
    no step is running, the compiled model can be dropped to free its memory, and later compiled again.
    """

    def __init__(
        self, config: ModelConfig, backend: Backend, weights: Weights, info: EngineInfo, compile_runner: CompileRunner
    ) -> None:
        self.config: Final = config
        self.backend: Final = backend
        self.ops: LiveOps = backend.ops  # the ops that update and read these weights in place
        self.weights: Final = weights
        self.info: Final = info
        # Hashes of the weights and adapters, by which HiCache and disaggregation tell whether KV can be reused.
        self.provenance: Final = Provenance(info.provenance, weights.parameters)
        # Callbacks that run at the end of each weight update. While they run, the weights are in memory and no other
        # update can change them.
        self.after_update: list[Callable[[], None]] = []
        self._compile = compile_runner
        self._runner: StepRunner | None = compile_runner()
        self.max_in_flight: Final = self._runner.max_in_flight

    @property
    def pools(self) -> Sequence[KvStore]:
        """The KV pool of each cache group. Do not keep a reference, or a pool would outlive its compiled model."""
        assert isinstance(self._runner, ModelRunner)
        return self._runner.pools

    def launch(self, plan: StepPlan) -> LaunchedStep:
        assert self._runner is not None
        return self._runner.launch(plan)

    def has_encoded(self, mm_items: Sequence[MultiModalItem], epoch: int) -> bool:
        """Returns whether the encoder cache holds all of `mm_items`. See `EncoderCache.has_all` for `epoch`."""
        assert isinstance(self._runner, ModelRunner) and self._runner.multimodal
        assert self._runner.multimodal.encoder_cache
        return self._runner.multimodal.encoder_cache.has_all(mm_items, epoch)

    def fingerprint(self) -> str:
        """Returns a hash of a few values of every tensor, as the backend stores them."""
        return fingerprint(self.weights, self.ops)

    def spare_memory(self) -> int:
        """Returns the bytes that further weights can take while serving goes on."""
        return self.backend.spare_memory() if isinstance(self.backend, Accelerator) else available_memory()

    def return_freed_memory(self) -> None:
        """Hands freed memory back to the OS and the GPU driver. Allocators would otherwise keep it for reuse."""
        trim_heap()
        if isinstance(self.backend, Accelerator):
            self.backend.free_memory()

    def offload_weights(self) -> WeightChange:
        """Frees the weights' memory, and returns a function that restores them."""
        matrices = {
            id(parameter.matrix): parameter.matrix
            for parameter in self.weights.parameters.values()
            if isinstance(parameter, MatrixParameter)
        }
        return self.ops.offload(list(matrices.values()))

    def drop_compiled_model(self) -> None:
        """Frees the compiled model, with its KV pools, buffers and CUDA graphs."""
        self._runner = None

    def restore_compiled_model(self) -> None:
        self._runner = self._runner or self._compile()
