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
    """Runs one rank's steps, and keeps the weight changes that the rank has prepared.

    `run` and `discard_change` send no reply. Every other RPC request goes through `handle`, which turns an exception
    into a reply. On a rank other than 0, these methods are called from one thread for each *lane*, which is one of the
    rank's connections to rank 0.
    """

    def __init__(self, model: LoadedModel, monitor: FailureMonitor) -> None:
        self._model = model
        self._monitor = monitor
        self._plan_decoder = PlanDecoder()
        self._idle_since = -math.inf
        self._launched: deque[LaunchedStep] = deque()
        self._prepared: dict[int, WeightChange] = {}
        # An applied change is kept until `DiscardChange`, because it holds the old weights, which are slow to free.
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

    def discard_change(self, change_id: int) -> None:
        self._prepared.pop(change_id, None)
        self._applied.pop(change_id, None)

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
            case rpc.DropCompiledModel():
                self._launched.clear()
                model.drop_compiled_model()
            case rpc.RestoreCompiledModel():
                # The GPU warm-up runs collectives, so a failure here must stop the other ranks too.
                with self._monitor.guard():
                    model.restore_compiled_model()
            case rpc.ReturnFreedMemory():
                model.return_freed_memory()
            case rpc.PrepareWeightUpdate(change_id, name, values, quantized):
                parameter = model.weights.parameters[name]
                self._prepared[change_id] = parameter.prepare_update(
                    model.ops, name, quantized or cast(HostArray, values)
                )
            case rpc.PrepareLoraUpdate(change_id, name, slot, parts):
                self._prepared[change_id] = self._matrix(name).prepare_lora_update(model.ops, slot, parts)
            case rpc.OffloadWeights(change_id):
                self._prepared[change_id] = model.offload_weights()
            case rpc.ApplyChange(change_id) if change_id in self._prepared:
                self._prepared[change_id]()
                self._applied[change_id] = self._prepared.pop(change_id)
            case rpc.ReadRows(name, rows):
                return self._matrix(name).read_rows(model.ops, rows)
            case rpc.ReadPages(group, pages, tokens):
                return model.pools[group].read(pages, tokens)
            case rpc.WritePages(group, pages, data):
                model.pools[group].write(pages, data)
        return None

    def _matrix(self, name: str) -> MatrixParameter:
        return cast(MatrixParameter, self._model.weights.parameters[name])
