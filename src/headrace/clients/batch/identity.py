"""Asks a server which model it serves, so that one output file never mixes the results of two models."""

import hashlib
from contextlib import suppress
from typing import Final

import msgspec
from msgspec import Struct

from headrace.clients.batch.result import ServedBy
from headrace.clients.connection import ModelConnection, ServerError

# The first rows of these tensors serve as a fingerprint of the weights. A fine-tune or a merged adapter changes at
# least one of the tensors. Any that the model lacks are skipped.
_SAMPLED_TENSORS: Final = (
    "model.embed_tokens.weight",
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.0.self_attn.o_proj.weight",
    "model.layers.0.mlp.down_proj.weight",
    "model.norm.weight",
    "encoder.layer.0.attention.self.query.weight",
)
_SAMPLED_ROWS: Final = 4


class _ModelCard(Struct):
    id: str
    root: object = None
    parent: object = None

    @property
    def path(self) -> str:
        return self.root if isinstance(self.root, str) and self.root else self.id


class _ModelList(Struct):
    data: list[_ModelCard]


class _HeadraceInfo(Struct):
    served_model_name: str
    weight_version: str
    # This field is never read. SGLang's reply lacks it, so requiring it keeps SGLang from being mistaken for Headrace.
    max_req_input_len: int


class _Replicas(Struct):
    dp_size: int = 1


class ModelChoice(Struct):
    """The fields by which a request chooses a model."""

    model: object = None
    lora_path: object = None


class ServerIdentity(Struct, frozen=True):
    """The model that a server serves. A field is None if the server does not report it."""

    model: str | None  # the model's path, or None for a server with several models
    adapters: dict[str, str]  # each LoRA adapter's path, by its name
    weights: str | None = None  # a fingerprint of the weights, from `_weights_digest`
    default_name: str | None = None  # the model name in replies to requests that name none

    def served_by(self, body: bytes) -> ServedBy:
        """Returns the model, weights and LoRA adapter that would serve this request body."""
        choice = msgspec.json.decode(body, type=ModelChoice) if self.adapters else ModelChoice()
        # A request names an adapter in `lora_path`, as its `model`, or as "base:adapter".
        for name in map(str, (choice.lora_path, choice.model, str(choice.model).rpartition(":")[2])):
            if name in self.adapters:
                return ServedBy(self.model, self.weights, (name, self.adapters[name]))
        return ServedBy(self.model, self.weights, None)

    def conflict(self, earlier: ServedBy) -> str | None:
        """Describes what produced an earlier result if this server differs from it, and otherwise returns None."""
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
    cards = (await connection.get("/v1/models", _ModelList)).data
    bases = [card.path for card in cards if not card.parent]
    model = bases[0] if len(bases) == 1 else None
    adapters = {card.id: card.path for card in cards if card.parent}
    with suppress(ServerError):  # other servers and most proxies have no such routes
        info = await connection.get("/model_info", _HeadraceInfo)
        return ServerIdentity(
            model, adapters, await _weights_digest(connection, info.weight_version), info.served_model_name
        )
    return ServerIdentity(model, adapters)


async def _weights_digest(connection: ModelConnection, version: str) -> str | None:
    """Hashes the weight version and the first rows of a few tensors. Returns None if the server withholds them."""
    dp_size, tensor_rows = (await connection.get("/server_info", _Replicas)).dp_size, []
    for name in _SAMPLED_TENSORS:
        query = msgspec.json.encode({"name": name, "truncate_size": _SAMPLED_ROWS})
        async with connection.open("/get_weights_by_name", query) as response:
            if response.status_code == 200:
                values = msgspec.json.decode(await response.aread(), type=list)
                tensor_rows.append(values[0] if dp_size > 1 else values)
            elif response.status_code != 400:  # 400 only means that the model has no such tensor
                return None
    return hashlib.sha256(msgspec.json.encode([version, tensor_rows])).hexdigest()[:16] if tensor_rows else None
