"""The registry of LoRA adapters, by name. The engine knows an adapter only by its slot."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Final

from headrace.core.errors import Field, InvalidRequestError
from headrace.core.messages import ControlReply
from headrace.core.weight_messages import LoadAdapterReq, UnloadAdapterReq
from headrace.service.dispatch.control_calls import ControlCalls
from headrace.service.dispatch.replicas import Replicas
from headrace.service.protocol.adapter import AdapterName, AdapterResult, AdapterSource, LoadedAdapter
from headrace.service.protocol.call import AdapterSelector
from headrace.service.protocol.parsing import per_prompt

# What Ollama's and llama-server's model names have after a colon: `latest`, a size such as `8b`, `e4b` or
# `8x7b-instruct`, or a quantization such as `Q4_K_M`.
_MODEL_TAG: Final = re.compile(r"(latest|e?[\d.]+(x\d+)?[bm]|(ud-)?i?q\d_\w+|b?f16)(-[^:]*)?", re.IGNORECASE)


class AdapterRegistry:
    """Loads and unloads LoRA adapters, and resolves the adapter that a request names.

    Each adapter occupies one of the engine's LoRA slots. Slots are numbered from 1, because 0 means the base model. A
    load or an unload runs to completion, even if its caller stops waiting.
    """

    def __init__(
        self, model_name: str, replicas: Replicas, controls: ControlCalls, check_accepting: Callable[[], None]
    ) -> None:
        self.loaded: dict[str, LoadedAdapter] = {}  # the adapters that accept requests
        self.slots = replicas.info.limits.max_adapters
        self._model_name = model_name
        self._replicas = replicas
        self._controls = controls
        self._check_accepting = check_accepting
        self._pending: dict[LoadedAdapter, asyncio.Task[ControlReply]] = {}  # the loads and unloads in progress
        # Every adapter name that was ever loaded. A `model` that names an unloaded adapter is thus refused, and is not
        # silently served by the base model.
        self._known_names: set[str] = set()

    @property
    def in_slots(self) -> set[LoadedAdapter]:
        """The adapters that occupy a slot, including those that are being loaded or unloaded."""
        return {*self.loaded.values(), *self._pending}

    async def load(self, source: AdapterSource) -> AdapterResult:
        return await self._change(lambda: self._reserve(source), self._load)

    async def unload(self, request: AdapterName) -> AdapterResult:
        """Refuses new requests for the adapter at once.

        Returns when its live requests have ended and its slot is free.
        """
        return await self._change(lambda: self._unregister(request), self._unload)

    def choose(self, selector: AdapterSelector, num_prompts: int) -> list[LoadedAdapter | None]:
        """Returns each prompt's adapter, or None where the prompt uses the base model."""
        if selector.lora_id:
            return [self._by_id(selector.lora_id)] * num_prompts
        if name := self._name_in(selector.model):
            return [self._by_name(name, "model")] * num_prompts
        names = per_prompt("lora_path", selector.lora_path if any(selector.lora_path or ()) else None, num_prompts)
        return [self._by_name(name, "lora_path") if name else None for name in names]

    def names_adapter(self, model: str) -> bool:
        """Returns whether the `model` field of a request refers to an adapter.

        The clients of some APIs send the name of an unrelated model, and a colon in that name would make it look like
        `base:adapter`. Those APIs call this first, and ignore `model` if the result is False.
        """
        return model.startswith(f"{self._model_name}:") or self._name_in(model) in self._known_names

    def _name_in(self, model: str) -> str:
        """Returns the adapter name in `model`, which is `base:adapter` or the name alone. Anything else gives "".

        A model tag, as in `qwen3:8b`, is not an adapter name, unless an adapter has been loaded under that very name.
        """
        if model in self._known_names:
            return model
        if f"{model}:".startswith(f"{self._model_name}:"):
            name = model[len(self._model_name) + 1 :]
        else:
            name = model.partition(":")[2]
        return "" if name not in self._known_names and _MODEL_TAG.fullmatch(name) else name

    def _by_name(self, name: str, field: str) -> LoadedAdapter:
        if name not in self.loaded:
            raise InvalidRequestError((Field(field), f" names the LoRA adapter {name[:80]!r}, which is not loaded."))
        return self.loaded[name]

    def _by_id(self, lora_id: str) -> LoadedAdapter:
        for adapter in self.loaded.values():
            if adapter.id == lora_id:
                return adapter
        raise InvalidRequestError((Field("lora_id"), f" {lora_id[:80]!r} matches no loaded adapter."))

    def _free_slot(self) -> int:
        if not self.slots:
            raise InvalidRequestError("This server takes no adapters. Launch it with --enable-lora.")
        free = set(range(1, self.slots + 1)) - {adapter.slot for adapter in self.in_slots}
        if not free:
            raise InvalidRequestError(f"{self.slots} adapters are loaded, the limit of --max-loaded-loras. Unload one.")
        return min(free)

    def _reserve(self, source: AdapterSource) -> LoadedAdapter:
        if source.lora_name == self._model_name:
            raise InvalidRequestError("`lora_name` is the name of the base model.")
        for other in self.in_slots:
            if other.name == source.lora_name or other.id == source.lora_id:
                state = "is already loaded" if other.name in self.loaded else "is being loaded or unloaded"
                raise InvalidRequestError(f"The adapter {other.name!r}, of the same name or id, {state}.")
        return LoadedAdapter(source, self._free_slot())

    def _unregister(self, request: AdapterName) -> LoadedAdapter:
        adapter = self._by_name(request.lora_name, "lora_name")
        if request.lora_id not in ("", adapter.id):
            raise InvalidRequestError(f"`lora_id` does not match the adapter {adapter.name!r}.")
        return self.loaded.pop(adapter.name)

    async def _change(
        self, pick: Callable[[], LoadedAdapter], work: Callable[[LoadedAdapter], Coroutine[None, None, ControlReply]]
    ) -> AdapterResult:
        """Runs a load or an unload.

        `pick` validates the request and returns the adapter, and `work` asks the engines.
        """
        self._check_accepting()
        try:
            adapter = pick()
        except InvalidRequestError as error:
            return self._result(False, error.message)
        self._pending[adapter] = asyncio.create_task(work(adapter))
        reply = await asyncio.shield(self._pending[adapter])
        return self._result(reply.success, "" if reply.success else reply.message)

    def _result(self, success: bool, message: str) -> AdapterResult:
        return AdapterResult(
            success, message, {name: adapter.source.lora_path for name, adapter in self.loaded.items()}
        )

    async def _load(self, adapter: LoadedAdapter) -> ControlReply:
        reply = await self._controls.ask(
            lambda call_id: LoadAdapterReq(call_id, adapter.slot, adapter.source.lora_path)
        )
        if not reply.success and len(self._replicas) > 1:  # some replicas may have loaded it
            await self._controls.ask(lambda call_id: UnloadAdapterReq(call_id, adapter.slot))
        del self._pending[adapter]
        if reply.success:
            self.loaded[adapter.name] = adapter
            self._known_names.add(adapter.name)
        return reply

    async def _unload(self, adapter: LoadedAdapter) -> ControlReply:
        await adapter.unused()
        reply = await self._controls.ask(lambda call_id: UnloadAdapterReq(call_id, adapter.slot))
        del self._pending[adapter]
        return reply
