"""Carries out rank 0's RPC requests on one rank's shard."""

import logging
import math
import time
from collections import deque
from typing import cast

from headrace.backends.ops import HostArray, WeightChange
from headrace.core.errors import HeadraceError
from headrace.core.step import LaunchedStep
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.distributed import rpc
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.plan_broadcast import PlanDecoder
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


class RankWorker:
    def __init__(self, model: LoadedModel, monitor: FailureMonitor) -> None:
        self._model = model
        self._monitor = monitor
        self._plan_decoder = PlanDecoder()
        self._idle_since = -math.inf
        self._launched: deque[LaunchedStep] = deque()
        self._prepared: dict[int, WeightChange] = {}
        # Kept until `Forget`: they hold the old weights, which are slow to free.
        self._applied: dict[int, WeightChange] = {}

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._idle_since

    def run(self, request: rpc.RunStep) -> None:
        self._idle_since = math.inf
        self._launched.append(self._model.launch(self._plan_decoder.plan(request.outlines)))
        if len(self._launched) >= self._model.max_in_flight:
            self._launched.popleft().result()
        self._idle_since = time.monotonic()

    def forget(self, change: int) -> None:
        self._prepared.pop(change, None)
        self._applied.pop(change, None)

    def handle(self, request: rpc.RpcRequest) -> rpc.RpcReply:
        try:
            return rpc.RpcReply(self._execute(request))
        except MemoryError:
            return rpc.RpcReply(failure="memory")
        except OSError as error:
            return rpc.RpcReply(failure="system", message=str(error))
        except HeadraceError as error:
            return rpc.RpcReply(failure="other", message=str(error))
        except Exception as error:
            logger.exception("A rank could not carry out %s", type(request).__name__)
            return rpc.RpcReply(failure="other", message=repr(error))

    def _execute(self, request: rpc.RpcRequest) -> HostArray | None:
        model = self._model
        match request:
            case rpc.DropProgram():
                self._launched.clear()
                model.drop_compiled_model()
            case rpc.RestoreProgram():
                with self._monitor.guard():  # the GPU warm-up runs collectives with the other ranks
                    model.restore_compiled_model()
            case rpc.ReturnMemory():
                model.return_freed_memory()
            case rpc.Replace(change, name, values, quantized):
                parameter = model.weights.parameters[name]
                self._prepared[change] = parameter.prepare_update(model.ops, name, quantized or cast(HostArray, values))
            case rpc.Adapt(change, name, slot, parts):
                self._prepared[change] = self._matrix(name).prepare_lora_update(model.ops, slot, parts)
            case rpc.OffloadWeights(change):
                self._prepared[change] = model.offload()
            case rpc.Apply(change) if change in self._prepared:
                self._prepared[change]()
                self._applied[change] = self._prepared.pop(change)
            case rpc.ReadRows(name, rows):
                return self._matrix(name).read_rows(model.ops, rows)
            case rpc.ReadPages(group, pages, tokens):
                return model.pools[group].read(pages, tokens)
            case rpc.WritePages(group, pages, data):
                model.pools[group].write(pages, data)
        return None

    def _matrix(self, name: str) -> MatrixParameter:
        return cast(MatrixParameter, self._model.weights.parameters[name])
