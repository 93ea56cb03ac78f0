"""The calls of an RL trainer: weight updates, weight versions, process groups, and releasing memory."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.config.model_args import ModelArgs
from headrace.core import weight_messages as calls
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import AbortReq, ControlCall, ControlReply, SetWeightVersionReq
from headrace.service.dispatch.aborter import Aborter
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.protocol import weight_requests as requests
from headrace.service.protocol.limits import MAX_UPLOADS


class TensorPayload:
    """Identifies one upload of tensors, from the first byte received until the tensors are handed to the engine."""


class WeightUpdater:
    """Turns an RL trainer's requests into control calls to the engines.

    An update returns the engine's reply, whether or not it succeeded. `read`, `release_memory` and `resume_memory`
    raise on failure.

    The updates between `begin` and `end` form an update transaction, which is committed as a whole. Tensors may take
    long to upload, so each upload is tracked as a `TensorPayload` until it reaches the engine. If an upload is lost on
    the way, the open transaction fails, so that it cannot commit only a part of the weights.
    """

    def __init__(
        self,
        args: ModelArgs,
        load_format: str,
        controls: ControlCalls,
        aborter: Aborter,
        check_accepting: Callable[[], None],
    ) -> None:
        self.model_path = args.model_path  # the checkpoint of the latest update from disk
        self.upload_slots = asyncio.Semaphore(MAX_UPLOADS)
        # A pickle is held in memory whole, so large ones are read one at a time.
        self.large_pickle_lock = asyncio.Lock()
        self._args = args
        self.load_format = load_format
        self._controls = controls
        self._aborter = aborter
        self._check_accepting = check_accepting
        self._arriving: set[TensorPayload] = set()

    @contextmanager
    def track_payload(self) -> Iterator[TensorPayload]:
        """Tracks a payload while it arrives.

        If the block raises, the open update transaction fails. Otherwise it could commit without these tensors.
        """
        payload = self.expect_payload()
        try:
            yield payload
        except BaseException as error:
            self.fail_payload(payload, error)
            raise

    def expect_payload(self) -> TensorPayload:
        self._check_accepting()
        self._arriving.add(payload := TensorPayload())
        return payload

    def fail_payload(self, payload: TensorPayload, error: BaseException) -> None:
        """Fails the open update transaction, unless the payload has already reached the engine."""
        if payload in self._arriving:
            self._arriving.remove(payload)
            self._fail_transaction(error.message if isinstance(error, RequestError) else "A call was cut short.")

    async def from_disk(self, update: requests.DiskUpdate) -> ControlReply:
        def record_source(reply: asyncio.Future[ControlReply]) -> None:
            if reply.result().success:
                self.model_path, self.load_format = update.model_path, reply.result().document.decode()

        reply = self._ask(lambda call_id: calls.UpdateFromDiskReq(call_id, update.model_path, *update.effects))
        reply.add_done_callback(record_source)
        return await asyncio.shield(reply)

    async def from_file(self, payload: TensorPayload, path: str, update: requests.UpdateOptions) -> ControlReply:
        return await self._send_payload(
            payload, lambda call_id: calls.UpdateFromFileReq(call_id, path, *update.effects)
        )

    async def from_pickle(self, payload: TensorPayload, pickle: bytes, update: requests.TensorUpdate) -> ControlReply:
        fields = (pickle, update.flattened, *update.effects)
        return await self._send_payload(payload, lambda call_id: calls.UpdateFromPickleReq(call_id, *fields))

    async def from_group(self, payload: TensorPayload, update: requests.GroupUpdate) -> ControlReply:
        fields = (update.group_name, update.tensors(), update.flattened, *update.effects)
        return await self._send_payload(payload, lambda call_id: calls.UpdateFromGroupReq(call_id, *fields))

    async def begin(self) -> ControlReply:
        self._drop_arriving()
        return await self._ask(calls.BeginUpdateReq)

    async def end(self, update: requests.UpdateOptions) -> ControlReply:
        self._drop_arriving()
        return await self._ask(lambda call_id: calls.EndUpdateReq(call_id, *update.effects))

    async def update_version(self, request: requests.VersionUpdate) -> ControlReply:
        self._check_accepting()
        if request.abort_all_requests:
            self._aborter.abort(AbortReq(abort_all=True))
        return await self._ask(lambda call_id: SetWeightVersionReq(call_id, request.new_version))

    async def join_group(self, group: requests.GroupOptions) -> ControlReply:
        """Joins the trainer's process group. Each rank of each replica is a member, numbered from `rank_offset`."""
        self._check_accepting()
        first_rank, tp_size, num_replicas = group.rank_offset, self._args.tp_size, self._args.dp_size
        # Check that every replica's ranks fit in the group. Otherwise some would wait for a group that they can never
        # join.
        if num_replicas > 1 and not 0 < first_rank <= group.world_size - num_replicas * tp_size:
            return ControlReply(
                0, False, f"rank_offset must be above 0, with {num_replicas * tp_size} ranks from there on."
            )
        rendezvous = (group.group_name, group.master_address, group.master_port)
        return await self._controls.ask_each(
            lambda call_id, rank: calls.JoinGroupReq(
                call_id, *rendezvous, first_rank + rank * tp_size, group.world_size, group.backend
            )
        )

    async def leave_group(self, group: requests.GroupName) -> ControlReply:
        return await self._ask(lambda call_id: calls.LeaveGroupReq(call_id, group.group_name))

    async def read(self, query: requests.WeightQuery) -> bytes:
        """Returns the first values of a weight, as a JSON array."""
        return await self._ask_or_raise(lambda call_id: calls.ReadWeightReq(call_id, query.name, query.truncate_size))

    async def release_memory(self, options: requests.MemoryOptions) -> None:
        await self._ask_or_raise(lambda call_id: calls.ReleaseMemoryReq(call_id, options.chosen))

    async def resume_memory(self, options: requests.MemoryOptions) -> None:
        await self._ask_or_raise(lambda call_id: calls.ResumeMemoryReq(call_id, options.chosen))

    async def _send_payload(self, payload: TensorPayload, message: Callable[[int], ControlCall]) -> ControlReply:
        if payload not in self._arriving:
            raise InvalidRequestError("A weight update began or ended while these tensors were arriving.")
        self._arriving.remove(payload)
        return await self._ask(message)

    def _drop_arriving(self) -> None:
        """Drops the uploads that are still arriving, and fails the transaction that they belong to.

        An upload belongs to the transaction in which it began, and must not land in a later one. It is not waited for,
        because its sender may have died without closing the connection.
        """
        if self._arriving:
            self._arriving.clear()
            self._fail_transaction("A call's tensors had not all arrived.")

    def _fail_transaction(self, cause: str) -> None:
        self._controls.ask(lambda call_id: calls.FailUpdateReq(call_id, cause))

    def _ask(self, message: Callable[[int], ControlCall]) -> asyncio.Future[ControlReply]:
        self._check_accepting()
        return self._controls.ask(message)

    async def _ask_or_raise(self, message: Callable[[int], ControlCall]) -> bytes:
        reply = await self._ask(message)
        if not reply.success:
            raise InvalidRequestError(reply.message)
        return reply.document
