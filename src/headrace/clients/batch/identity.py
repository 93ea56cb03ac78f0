"""Asks a server which model it serves, so that one output file never mixes the results of two models."""

import hashlib
from contextlib import suppress
from typing import Final

import msgspec
from msgspec import Struct

from headrace.clients.batch.result import ServedBy
from headrace.clients.connection import ModelConnection, ServerError

# A fine-tune or a merged adapter changes some of these. A model need not have all.
_SAMPLED_TENSORS: Final = (
    "model.embed_tokens.weight",
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.0.self_attn.o_proj.weight",
    "model.layers.0.mlp.down_proj.weight",
    "model.norm.weight",
    "encoder.layer.0.attention.self.query.weight",
)
_SAMPLED_ROWS: Final = 4


class _Card(Struct):
    id: str
    root: object = None
    parent: object = None

    @property
    def path(self) -> str:
        return self.root if isinstance(self.root, str) and self.root else self.id


class _Cards(Struct):
    data: list[_Card]


class _HeadraceInfo(Struct):
    served_model_name: str
    weight_version: str
    max_req_input_len: int  # SGLang has the route, but not this field


class _Replicas(Struct):
    dp_size: int = 1


class ModelChoice(Struct):
    """The fields by which a request chooses a model."""

    model: object = None
    lora_path: object = None


class ServerIdentity(Struct, frozen=True):
    """The model that a server serves. A field is None if the server does not report it."""

    model: str | None  # None for a server with several models, where each line chooses one
    adapters: dict[str, str]  # the path of each, by name
    weights: str | None = None
    default_name: str | None = None  # the model name in replies to requests that name none

    def served_by(self, body: bytes) -> ServedBy:
        """Returns the model, weights and LoRA adapter that would serve this request body."""
        choice = msgspec.json.decode(body, type=ModelChoice) if self.adapters else ModelChoice()
        named = (choice.lora_path, choice.model, str(choice.model).rpartition(":")[2])
        adapter = next(((name, self.adapters[name]) for name in map(str, named) if name in self.adapters), None)
        return ServedBy(self.model, self.weights, adapter)

    def conflict(self, earlier: ServedBy) -> str | None:
        """Describes what produced an earlier result, or returns None if the same would serve it now."""
        if earlier.model and self.model and earlier.model != self.model:
            return f"the model {earlier.model[:200]!r}, and not {self.model[:200]!r}"
        if earlier.weights and self.weights and earlier.weights != self.weights:
            return "other weights than this model has now"
        if earlier.adapter:
            name, path = earlier.adapter
            if self.adapters.get(name, path) != path:
                return f"another adapter named {name[:200]!r}"
        return None


async def identify(connection: ModelConnection) -> ServerIdentity:
    """Queries the server's identity. Raises `ServerError`, so a wrong URL or key stops a run before it starts."""
    cards = (await connection.get("/v1/models", _Cards)).data
    bases = [card.path for card in cards if not card.parent]
    model, adapters = bases[0] if len(bases) == 1 else None, {card.id: card.path for card in cards if card.parent}
    with suppress(ServerError):  # other servers and most proxies have no such routes
        info = await connection.get("/model_info", _HeadraceInfo)
        return ServerIdentity(model, adapters, await _digest(connection, info.weight_version), info.served_model_name)
    return ServerIdentity(model, adapters)


async def _digest(connection: ModelConnection, version: str) -> str | None:
    replicas, samples = (await connection.get("/server_info", _Replicas)).dp_size, []
    for name in _SAMPLED_TENSORS:
        query = msgspec.json.encode({"name": name, "truncate_size": _SAMPLED_ROWS})
        async with connection.open("/get_weights_by_name", query) as response:
            if response.status_code == 200:
                values = msgspec.json.decode(await response.aread(), type=list)
                samples.append(values[0] if replicas > 1 else values)
            elif response.status_code != 400:
                return None
    return hashlib.sha256(msgspec.json.encode([version, samples])).hexdigest()[:16] if samples else None
