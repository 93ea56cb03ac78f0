"""The LoRA adapters by name. The engine knows only their slots."""

import asyncio
from collections.abc import Callable, Coroutine

from headrace.core.errors import InvalidRequestError
from headrace.core.messages import ControlReply
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.service.dispatch.dispatcher import Dispatcher
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource, LoadedAdapter
from headrace.service.protocol.call import AdapterChoice
from headrace.service.protocol.parsing import per_prompt


class Adapters:
    """A load or an unload runs to its end whether or not its caller waits."""

    def __init__(self, model_name: str, dispatcher: Dispatcher, check_accepting: Callable[[], None]) -> None:
        self.loaded: dict[str, LoadedAdapter] = {}  # those that take requests
        self.slots = dispatcher.replicas.info.limits.max_adapters
        self._model_name = model_name
        self._dispatcher = dispatcher
        self._check_accepting = check_accepting
        self._changing: dict[LoadedAdapter, asyncio.Task[ControlReply]] = {}  # on their way in or out
        self._names: set[str] = set()  # ever loaded, so that no `model` falls back to the base once its adapter goes

    @property
    def held(self) -> set[LoadedAdapter]:
        return {*self.loaded.values(), *self._changing}

    async def load(self, source: AdapterSource) -> AdapterResult:
        return await self._change(lambda: self._admit(source), self._load)

    async def unload(self, named: AdapterName) -> AdapterResult:
        """New requests are refused at once. Return when the live ones have ended and the slot is empty."""
        return await self._change(lambda: self._dismiss(named), self._unload)

    def choose(self, choice: AdapterChoice, prompts: int) -> list[LoadedAdapter | None]:
        """For each prompt."""
        if choice.lora_id:
            return [self._by_id(choice.lora_id)] * prompts
        if name := self._name_in(choice.model):
            return [self._by_name(name, "model")] * prompts
        names = per_prompt("lora_path", choice.lora_path if any(choice.lora_path or ()) else None, prompts)
        return [self._by_name(name, "lora_path") if name else None for name in names]

    def is_meant_by(self, model: str) -> bool:
        """For a dialect in which the names of other models hold colons."""
        return model.startswith(f"{self._model_name}:") or self._name_in(model) in self._names

    def _name_in(self, model: str) -> str:
        """Any `model` is the base model, except for `base:adapter` and an adapter's own name."""
        if model in self._names:
            return model
        if f"{model}:".startswith(f"{self._model_name}:"):
            return model[len(self._model_name) + 1 :]
        return model.partition(":")[2]

    def _by_name(self, name: str, field: str) -> LoadedAdapter:
        if name not in self.loaded:
            raise InvalidRequestError(f"`{field}` names the LoRA adapter {name[:80]!r}, which is not loaded.", field)
        return self.loaded[name]

    def _by_id(self, lora_id: str) -> LoadedAdapter:
        for adapter in self.loaded.values():
            if adapter.id == lora_id:
                return adapter
        raise InvalidRequestError(f"`lora_id` {lora_id[:80]!r} is that of no loaded adapter.", "lora_id")

    def _free_slot(self) -> int:
        if not self.slots:
            raise InvalidRequestError("This server takes no adapters. Launch it with --enable-lora.")
        free = set(range(1, self.slots + 1)) - {adapter.slot for adapter in self.held}
        if not free:
            raise InvalidRequestError(f"{self.slots} adapters are loaded, the limit of --max-loaded-loras. Unload one.")
        return min(free)

    def _admit(self, source: AdapterSource) -> LoadedAdapter:
        if source.lora_name == self._model_name:
            raise InvalidRequestError("`lora_name` is the name of the base model.")
        for other in self.held:
            if other.name == source.lora_name or other.id == source.lora_id:
                state = "is already loaded" if other.name in self.loaded else "is being loaded or unloaded"
                raise InvalidRequestError(f"The adapter {other.name!r}, of the same name or id, {state}.")
        return LoadedAdapter(source, self._free_slot())

    def _dismiss(self, named: AdapterName) -> LoadedAdapter:
        adapter = self._by_name(named.lora_name, "lora_name")
        if named.lora_id not in ("", adapter.id):
            raise InvalidRequestError(f"`lora_id` is not that of the adapter {adapter.name!r}.")
        return self.loaded.pop(adapter.name)

    async def _change(
        self, pick: Callable[[], LoadedAdapter], work: Callable[[LoadedAdapter], Coroutine[None, None, ControlReply]]
    ) -> AdapterResult:
        self._check_accepting()
        try:
            adapter = pick()
        except InvalidRequestError as error:
            return self._result(False, error.message)
        self._changing[adapter] = asyncio.create_task(work(adapter))
        reply = await asyncio.shield(self._changing[adapter])
        return self._result(reply.success, "" if reply.success else reply.message)

    def _result(self, success: bool, message: str) -> AdapterResult:
        return AdapterResult(success, message, {name: each.source.lora_path for name, each in self.loaded.items()})

    async def _load(self, adapter: LoadedAdapter) -> ControlReply:
        reply = await self._dispatcher.controls.ask(
            lambda call: LoadAdapterReq(call, adapter.slot, adapter.source.lora_path)
        )
        if not reply.success and len(self._dispatcher.replicas) > 1:  # some of them may hold it
            await self._dispatcher.controls.ask(lambda call: UnloadAdapterReq(call, adapter.slot))
        del self._changing[adapter]
        if reply.success:
            self.loaded[adapter.name] = adapter
            self._names.add(adapter.name)
        return reply

    async def _unload(self, adapter: LoadedAdapter) -> ControlReply:
        await adapter.unused()
        reply = await self._dispatcher.controls.ask(lambda call: UnloadAdapterReq(call, adapter.slot))
        del self._changing[adapter]
        return reply
