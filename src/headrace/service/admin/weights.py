"""A trainer's calls: new weights, their label, the group that brings them, and the memory that they take."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.config.server_args import ServerArgs
from headrace.core import weight_messages as calls
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import AbortReq, ControlCall, ControlReply, RelabelReq
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.protocol import weight_requests as requests
from headrace.service.protocol.limits import MAX_UPLOADS


class TensorPayload:
    """The tensors of one call, from its first byte until the engine is told of them."""


class WeightUpdater:
    """An update is answered with the engine's verdict. The other calls raise if they are refused."""

    def __init__(self, args: ServerArgs, dispatcher: Dispatcher, check_accepting: Callable[[], None]) -> None:
        self.model_path = args.model_path  # the latest that came from disk
        self.upload_slots = asyncio.Semaphore(MAX_UPLOADS)
        self.large_pickle = asyncio.Lock()  # A pickle is held in memory whole, so large ones take turns.
        self._args = args
        self.load_format = dispatcher.replicas[0].engine.info.model.load_format
        self._dispatcher = dispatcher
        self._check_accepting = check_accepting
        self._arriving: set[TensorPayload] = set()

    @contextmanager
    def parcel(self) -> Iterator[TensorPayload]:
        """A parcel that is lost on its way fails an open bracket, which would otherwise end without its tensors."""
        parcel = self.expect()
        try:
            yield parcel
        except BaseException as error:
            self.lose(parcel, error)
            raise

    def expect(self) -> TensorPayload:
        self._check_accepting()
        self._arriving.add(parcel := TensorPayload())
        return parcel

    def lose(self, parcel: TensorPayload, error: BaseException) -> None:
        if parcel in self._arriving:
            self._arriving.remove(parcel)
            self._spoil(error.message if isinstance(error, RequestError) else "A call was cut short.")

    async def from_disk(self, update: requests.DiskUpdate) -> ControlReply:
        def follow(reply: asyncio.Future[ControlReply]) -> None:
            if reply.result().success:
                self.model_path, self.load_format = update.model_path, reply.result().document.decode()

        reply = self._ask(lambda call: calls.UpdateFromDiskReq(call, update.model_path, *update.effects))
        reply.add_done_callback(follow)
        return await asyncio.shield(reply)

    async def from_file(self, parcel: TensorPayload, path: str, update: requests.UpdateOptions) -> ControlReply:
        return await self._hand_over(parcel, lambda call: calls.UpdateFromFileReq(call, path, *update.effects))

    async def from_pickle(self, parcel: TensorPayload, pickle: bytes, update: requests.TensorUpdate) -> ControlReply:
        fields = (pickle, update.flattened, *update.effects)
        return await self._hand_over(parcel, lambda call: calls.UpdateFromPickleReq(call, *fields))

    async def from_group(self, parcel: TensorPayload, update: requests.GroupUpdate) -> ControlReply:
        fields = (update.group_name, update.tensors(), update.flattened, *update.effects)
        return await self._hand_over(parcel, lambda call: calls.UpdateFromGroupReq(call, *fields))

    async def begin(self) -> ControlReply:
        self._cut_off()
        return await self._ask(calls.BeginUpdateReq)

    async def end(self, update: requests.UpdateOptions) -> ControlReply:
        self._cut_off()
        return await self._ask(lambda call: calls.EndUpdateReq(call, *update.effects))

    async def relabel(self, request: requests.Relabelling) -> ControlReply:
        self._check_accepting()
        if request.abort_all_requests:
            self._dispatcher.abort(AbortReq(abort_all=True))
        return await self._ask(lambda call: RelabelReq(call, request.new_version))

    async def join_group(self, group: requests.GroupOptions) -> ControlReply:
        """Each rank of each replica is a member, from `rank_offset` on."""
        self._check_accepting()
        first, width, replicas = group.rank_offset, self._args.tp_size, self._args.dp_size
        if replicas > 1 and not 0 < first <= group.world_size - replicas * width:  # or some would wait in vain
            return ControlReply(0, False, f"rank_offset must be above 0, with {replicas * width} ranks from there on.")
        meeting = (group.group_name, group.master_address, group.master_port)
        return await self._dispatcher.controls.ask_each(
            lambda call, rank: calls.JoinGroupReq(call, *meeting, first + rank * width, group.world_size, group.backend)
        )

    async def leave_group(self, group: requests.GroupName) -> ControlReply:
        return await self._ask(lambda call: calls.LeaveGroupReq(call, group.group_name))

    async def read(self, query: requests.WeightQuery) -> bytes:
        """A JSON array."""
        return await self._demand(lambda call: calls.ReadWeightReq(call, query.name, query.truncate_size))

    async def release_memory(self, options: requests.MemoryOptions) -> None:
        await self._demand(lambda call: calls.ReleaseMemoryReq(call, options.chosen))

    async def resume_memory(self, options: requests.MemoryOptions) -> None:
        await self._demand(lambda call: calls.ResumeMemoryReq(call, options.chosen))

    async def _hand_over(self, parcel: TensorPayload, message: Callable[[int], ControlCall]) -> ControlReply:
        if parcel not in self._arriving:
            raise InvalidRequestError("A weight update began or ended while these tensors were arriving.")
        self._arriving.remove(parcel)
        return await self._ask(message)

    def _cut_off(self) -> None:
        """A parcel belongs to the bracket in which it set out. Its sender may have died unnoticed."""
        if self._arriving:
            self._arriving.clear()
            self._spoil("A call's tensors had not all arrived.")

    def _spoil(self, cause: str) -> None:
        self._dispatcher.controls.ask(lambda call: calls.SpoilUpdateReq(call, cause))

    def _ask(self, message: Callable[[int], ControlCall]) -> asyncio.Future[ControlReply]:
        self._check_accepting()
        return self._dispatcher.controls.ask(message)

    async def _demand(self, message: Callable[[int], ControlCall]) -> bytes:
        reply = await self._ask(message)
        if not reply.success:
            raise InvalidRequestError(reply.message)
        return reply.document
