"""A loaded LoRA adapter, and the requests that load and unload one."""

import asyncio
from typing import Annotated
from uuid import uuid4

import msgspec
from msgspec import Meta, Struct

from headrace.core.errors import LaunchError
from headrace.core.kv_allocation import Namespace
from headrace.service.protocol.limits import MAX_LABEL_CHARS
from headrace.service.protocol.weight_requests import Label, Location

Name = Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_CHARS)]


class AdapterName(Struct, frozen=True, kw_only=True):
    lora_name: Name
    lora_id: Label = ""  # chosen by gRPC clients


class AdapterSource(AdapterName, frozen=True, kw_only=True):
    lora_path: Location
    pinned: bool = False  # ignored: no adapter is ever evicted


class AdapterResult(Struct, frozen=True):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]  # paths by name


class LoadedAdapter:
    """An adapter in one of the engine's LoRA slots. It tracks its users, so that an unload can wait for them."""

    def __init__(self, source: AdapterSource, slot: int) -> None:
        # This is unique to one load, whereas a name, an id or a slot can be reused for other weights.
        self._identity = uuid4().hex
        self.source = source
        self.name = source.lora_name
        self.id = source.lora_id or self._identity
        self.slot = slot
        self._users: set[object] = set()
        self._left = asyncio.Event()

    def namespace(self, plain: Namespace) -> Namespace:
        """Returns the prefix cache namespace of a request that uses this adapter.

        `plain` is the request's (`cache_salt`, `extra_key`), or is empty. The result has four parts, so it never equals
        the namespace of a request without an adapter, and the two never share cached KV.
        """
        return (*(plain or ("", "")), self.name, self._identity)

    def enter(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        self._users.discard(user)
        self._left.set()

    async def unused(self) -> None:
        """Waits until no pending call or sample uses the adapter."""
        while self._users:
            self._left.clear()
            await self._left.wait()


def namespace_parts(namespace: Namespace) -> tuple[Namespace, str | None]:
    """Splits a prefix cache namespace into its (`cache_salt`, `extra_key`) and the name of its adapter, if any."""
    return namespace[:2], namespace[2] if any(namespace[2:4]) else None


def launch_source(spelling: str) -> AdapterSource:
    """Parses one of `--lora-paths`: `PATH`, `NAME=PATH`, or a JSON object as for `/load_lora_adapter`."""
    name, equals, path = spelling.partition("=")
    try:
        if spelling.lstrip().startswith("{"):
            return msgspec.json.decode(spelling, type=AdapterSource)
        return msgspec.convert({"lora_name": name, "lora_path": path if equals else name}, AdapterSource)
    except msgspec.MsgspecError as error:
        raise LaunchError(f"--lora-paths {spelling!r}: {error}.") from None
