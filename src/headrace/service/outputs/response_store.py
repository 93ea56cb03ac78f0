"""Finished responses, kept so that a client can fetch one or go on from it."""

from msgspec import Struct

from headrace.service.protocol import limits
from headrace.utils.lru import Lru


class StoredResponse(Struct, frozen=True):
    """As JSON, so that its size is known and nothing can change it."""

    reply: bytes
    messages: bytes  # the whole conversation, so it outlives the responses before it

    @property
    def size(self) -> int:
        return len(self.reply) + len(self.messages)


class ResponseStore:
    """Drops the least recently used. Call it only on the service's event loop."""

    def __init__(self) -> None:
        self._responses: Lru[str, StoredResponse] = Lru(limits.MAX_STORED_BYTES, limits.MAX_STORED_RESPONSES)

    def get(self, response_id: str) -> StoredResponse | None:
        return self._responses.get(response_id)

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """False if it is too large to keep."""
        return self._responses.put(response_id, response, response.size)

    def remove(self, response_id: str) -> None:
        self._responses.discard(response_id)
