"""The control tasks that update, read and release the model's weights.

A *call* here is a control call, a message from the service that gets one reply. A control task is the generator that
carries it out, as `core/control_task.py` explains.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Final

import msgspec

from headrace.config.model_args import ModelArgs
from headrace.core import weight_messages as calls
from headrace.core.control_task import ControlTask, TaskSteps, Until, run_in_thread
from headrace.core.messages import ControlCall, SetWeightVersionReq
from headrace.features.weight_update.checkpoint import add_checkpoint
from headrace.features.weight_update.incoming_tensors import IncomingTensor, UpdateError, tensors_in_file
from headrace.features.weight_update.memory_release import MemoryOccupation
from headrace.features.weight_update.pending import PendingUpdate, find_parameter
from headrace.features.weight_update.pickles import tensors_in_pickle
from headrace.features.weight_update.process_groups import UpdateGroups
from headrace.features.weight_update.swap import swap
from headrace.features.weight_update.transaction import UpdateTransaction
from headrace.models.weights.parameters import MatrixParameter
from headrace.runner.model import LoadedModel
from headrace.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS: Final = 600.0  # how long a trainer may be silent in a transaction, rendezvous or broadcast
MAX_VALUES_READ: Final = 1 << 24

TensorCall = calls.UpdateFromFileReq | calls.UpdateFromPickleReq | calls.UpdateFromGroupReq
# A context manager that yields a call's tensors. It opens or receives nothing until it is entered.
TensorSource = AbstractContextManager[Iterable[IncomingTensor]]


class WeightUpdates:
    """Creates the control task for each call that concerns the weights.

    Tensors may come from a checkpoint, a file, a pickle or a trainer's broadcast. They are all collected in a
    `PendingUpdate`, which `swap` applies between two steps. Usually each call is an update of its own, but in a
    transaction the tensor calls add to one update, which is applied when the transaction ends.

    Only `model` is updated. The draft models in `drafts` release and resume their memory along with it.
    """

    def __init__(
        self, args: ModelArgs, model: LoadedModel, scheduler: Scheduler, drafts: Sequence[LoadedModel] = ()
    ) -> None:
        self._args = args
        self._model = model
        self._scheduler = scheduler
        self._groups = UpdateGroups(args, model.info.device, TIMEOUT_SECONDS)
        self._memory_occupation = MemoryOccupation([model, *drafts], scheduler)
        self._transaction: UpdateTransaction | None = None

    def task_for(self, call: ControlCall) -> ControlTask | None:
        match call:
            case calls.UpdateFromDiskReq():
                return self._from_disk(call)
            case calls.UpdateFromFileReq():
                return self._from_tensors(call, _on_entry(partial(tensors_in_file, Path(call.path))))
            case calls.UpdateFromPickleReq():
                return self._from_tensors(call, _on_entry(partial(tensors_in_pickle, call.pickle, call.flattened)))
            case calls.UpdateFromGroupReq():
                return self._from_tensors(call, self._groups.broadcasts(call))
            case calls.BeginUpdateReq():
                return self._begin()
            case calls.FailUpdateReq():
                return self._fail_transaction(call.cause)
            case calls.EndUpdateReq():
                return self._end(call)
            case SetWeightVersionReq():
                return self._relabel(call.weight_version)
            case calls.ReadWeightReq():
                return self._read(call.name, call.count)
            case calls.JoinGroupReq():
                return self._groups.join(call)
            case calls.LeaveGroupReq():
                return self._groups.leave(call.group_name)
            case calls.ReleaseMemoryReq():
                return self._memory_occupation.release(call.tags)
            case calls.ResumeMemoryReq():
                return self._memory_occupation.resume(call.tags)
        return None

    def close(self) -> None:
        """Stops the group processes and the transaction's timer, which would otherwise outlive the engine."""
        self._groups.close()
        if self._transaction:
            self._transaction.fail("the engine has stopped")

    def _from_disk(self, call: calls.UpdateFromDiskReq) -> ControlTask:
        yield Until.EXCLUSIVE
        update = PendingUpdate(self._model)
        load_format = yield from run_in_thread(
            partial(add_checkpoint, update, call.model_path, self._args, self._model)
        )
        update.end_with(call.weight_version, call.abort_all)
        message = yield from self._apply(update)
        if self._transaction and self._transaction.holds_tensors:
            self._transaction.fail("an update from disk came in between")
        return message, load_format.encode()

    def _from_tensors(self, call: TensorCall, source: TensorSource) -> ControlTask:
        yield Until.EXCLUSIVE
        if self._transaction is None:
            update = PendingUpdate(self._model)
            # A broadcast can be received only once, so its tensors are copied as they arrive.
            keep = isinstance(call, calls.UpdateFromGroupReq)
            yield from run_in_thread(partial(_receive, call, source, lambda: update, keep))
            return (yield from self._apply(update))
        with self._transaction.call():
            yield from run_in_thread(partial(_receive, call, source, self._transaction.update, keep=True))
        return "The tensors are staged until the update ends."

    def _begin(self) -> ControlTask:
        yield Until.EXCLUSIVE
        if self._transaction:
            logger.warning("A weight update that was begun and never ended is discarded")
            self._transaction.fail("another was begun")
        self._transaction = UpdateTransaction(PendingUpdate(self._model), TIMEOUT_SECONDS)
        return "The update has begun."

    def _fail_transaction(self, cause: str) -> ControlTask:
        yield Until.EXCLUSIVE
        if self._transaction:
            self._transaction.fail(f"a call failed: {cause}")
        return "The failure is noted."

    def _end(self, call: calls.EndUpdateReq) -> ControlTask:
        yield Until.EXCLUSIVE
        transaction, self._transaction = self._transaction, None
        if transaction is None:
            raise UpdateError("no update has been begun")
        update = transaction.update()
        update.end_with(call.weight_version, call.abort_all)
        return (yield from self._apply(update))

    def _apply(self, update: PendingUpdate) -> TaskSteps[str]:
        self._memory_occupation.require_weights()
        count = len(update)
        yield from swap(self._model, self._scheduler, update, self._args.dp_size)
        logger.info("Updated %d tensors; the weight version is %r", count, self._scheduler.outbox.weight_version)
        return "The weights are updated."

    def _relabel(self, version: str) -> ControlTask:
        # Wait for earlier updates to end, or the new version could label weights that are about to be replaced.
        yield Until.EXCLUSIVE
        self._scheduler.set_weight_version(version)
        return "Weight version updated."

    def _read(self, name: str, count: int) -> ControlTask:
        yield Until.EXCLUSIVE
        self._memory_occupation.require_weights()
        return "", (yield from run_in_thread(partial(self._first_values, name, count)))

    def _first_values(self, name: str, count: int) -> bytes:
        param = find_parameter(self._model.weights.parameters, name)
        if not isinstance(param, MatrixParameter):
            return msgspec.json.encode(param.values[:count].tolist())
        rows, width = min(count, param.shape[0]), param.shape[1]
        if rows * width > MAX_VALUES_READ:
            raise UpdateError(f"at most {MAX_VALUES_READ // width} rows of {name} can be read at once")
        # Encode row by row, so that the step thread can take the GIL in between.
        values = param.read_rows(self._model.ops, rows)
        return b"[%b]" % b",".join(msgspec.json.encode(row.tolist()) for row in values)


@contextmanager
def _on_entry(open_tensors: Callable[[], list[IncomingTensor]]) -> Iterator[list[IncomingTensor]]:
    """Makes a `TensorSource` that calls `open_tensors` only when it is entered."""
    yield open_tensors()


def _receive(call: TensorCall, source: TensorSource, find_update: Callable[[], PendingUpdate], keep: bool) -> None:
    """Adds a control call's tensors to the update that `find_update` returns.

    `find_update` raises if the transaction has failed. The source is entered first even so, because the sender stays
    blocked until its tensors have been opened or received.
    """
    with source as tensors:
        update = find_update()
        update.add(tensors, keep)
    update.end_with(call.weight_version, call.abort_all)
