"""One rank's shard, and how it carries out orders."""

import logging
import math
import time
from collections import deque
from typing import cast

from headrace.backends.ops import Change, HostArray
from headrace.core.errors import HeadraceError
from headrace.core.step import LaunchedStep
from headrace.models.held import HeldMatrix
from headrace.ranks import orders
from headrace.ranks.fuse import Fuse
from headrace.ranks.outline import Planner
from headrace.runner.model import LoadedModel

logger = logging.getLogger(__name__)


class Member:
    def __init__(self, model: LoadedModel, fuse: Fuse) -> None:
        self._model = model
        self._fuse = fuse
        self._planner = Planner()
        self._idle_since = -math.inf
        self._launched: deque[LaunchedStep] = deque()
        self._prepared: dict[int, Change] = {}
        self._applied: dict[int, Change] = {}  # they hold the old weights, which take long to free

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._idle_since

    def run(self, order: orders.Run) -> None:
        self._idle_since = math.inf
        self._launched.append(self._model.launch(self._planner.plan(order.outlines)))
        if len(self._launched) >= self._model.max_in_flight:
            self._launched.popleft().result()
        self._idle_since = time.monotonic()

    def forget(self, change: int) -> None:
        self._prepared.pop(change, None)
        self._applied.pop(change, None)

    def answer(self, order: orders.Order) -> orders.Reply:
        try:
            return orders.Reply(self._obey(order))
        except MemoryError:
            return orders.Reply(failure="memory")
        except OSError as error:
            return orders.Reply(failure="system", message=str(error))
        except HeadraceError as error:
            return orders.Reply(failure="other", message=str(error))
        except Exception as error:
            logger.exception("A rank could not carry out %s", type(order).__name__)
            return orders.Reply(failure="other", message=repr(error))

    def _obey(self, order: orders.Order) -> HostArray | None:
        model = self._model
        match order:
            case orders.DropProgram():
                self._launched.clear()
                model.drop_program()
            case orders.RestoreProgram():
                with self._fuse.guard():  # a GPU rehearses steps, and so meets the others in collectives
                    model.restore_program()
            case orders.ReturnMemory():
                model.return_freed_memory()
            case orders.Replace(change, name, values, quantized):
                held = model.weights.held[name]
                self._prepared[change] = held.replacement(model.ops, name, quantized or cast(HostArray, values))
            case orders.Adapt(change, name, slot, parts):
                self._prepared[change] = self._matrix(name).adaptation(model.ops, slot, parts)
            case orders.Stow(change):
                self._prepared[change] = model.stow()
            case orders.Apply(change) if change in self._prepared:
                self._prepared[change]()
                self._applied[change] = self._prepared.pop(change)
            case orders.ReadRows(name, rows):
                return self._matrix(name).read_rows(model.ops, rows)
            case orders.ReadPages(group, pages, tokens):
                return model.pools[group].read(pages, tokens)
            case orders.WritePages(group, pages, data):
                model.pools[group].write(pages, data)
        return None

    def _matrix(self, name: str) -> HeldMatrix:
        return cast(HeldMatrix, self._model.weights.held[name])
