"""One rank's shard, and how it carries out orders."""

import logging
import math
import time
from collections import deque
from typing import cast

from headrace.backends.ops import HostArray, WeightChange
from headrace.core.errors import HeadraceError
from headrace.core.step import LaunchedStep
from headrace.models.loading.parameters import MatrixParameter
from headrace.runner.distributed import rpc
from headrace.runner.distributed.failure_monitor import FailureMonitor
from headrace.runner.distributed.plan_broadcast import Planner
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


class RankWorker:
    def __init__(self, model: LoadedModel, fuse: FailureMonitor) -> None:
        self._model = model
        self._fuse = fuse
        self._planner = Planner()
        self._idle_since = -math.inf
        self._launched: deque[LaunchedStep] = deque()
        self._prepared: dict[int, WeightChange] = {}
        self._applied: dict[int, WeightChange] = {}  # they hold the old weights, which take long to free

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._idle_since

    def run(self, order: rpc.Run) -> None:
        self._idle_since = math.inf
        self._launched.append(self._model.launch(self._planner.plan(order.outlines)))
        if len(self._launched) >= self._model.max_in_flight:
            self._launched.popleft().result()
        self._idle_since = time.monotonic()

    def forget(self, change: int) -> None:
        self._prepared.pop(change, None)
        self._applied.pop(change, None)

    def answer(self, order: rpc.RpcRequest) -> rpc.RpcReply:
        try:
            return rpc.RpcReply(self._obey(order))
        except MemoryError:
            return rpc.RpcReply(failure="memory")
        except OSError as error:
            return rpc.RpcReply(failure="system", message=str(error))
        except HeadraceError as error:
            return rpc.RpcReply(failure="other", message=str(error))
        except Exception as error:
            logger.exception("A rank could not carry out %s", type(order).__name__)
            return rpc.RpcReply(failure="other", message=repr(error))

    def _obey(self, order: rpc.RpcRequest) -> HostArray | None:
        model = self._model
        match order:
            case rpc.DropProgram():
                self._launched.clear()
                model.drop_program()
            case rpc.RestoreProgram():
                with self._fuse.guard():  # a GPU rehearses steps, and so meets the others in collectives
                    model.restore_program()
            case rpc.ReturnMemory():
                model.return_freed_memory()
            case rpc.Replace(change, name, values, quantized):
                held = model.weights.held[name]
                self._prepared[change] = held.replacement(model.ops, name, quantized or cast(HostArray, values))
            case rpc.Adapt(change, name, slot, parts):
                self._prepared[change] = self._matrix(name).adaptation(model.ops, slot, parts)
            case rpc.OffloadWeights(change):
                self._prepared[change] = model.stow()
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
        return cast(MatrixParameter, self._model.weights.held[name])
