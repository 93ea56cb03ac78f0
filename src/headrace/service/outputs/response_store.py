"""Stores finished replies of the Responses API, so that a client can fetch or continue one."""

from msgspec import Struct

from headrace.service.protocol import limits
from headrace.utils.lru import Lru


class StoredResponse(Struct, frozen=True):
    """A response and its conversation, both as encoded JSON, which is immutable and has a known size."""

    reply: bytes
    # The full conversation. Continuing this response therefore works even after the earlier responses were evicted.
    messages: bytes

    @property
    def size(self) -> int:
        return len(self.reply) + len(self.messages)


class ResponseStore:
    """An LRU store of responses. Use it only on the service's event loop."""

    def __init__(self) -> None:
        self._responses: Lru[str, StoredResponse] = Lru(limits.MAX_STORED_BYTES, limits.MAX_STORED_RESPONSES)

    def get(self, response_id: str) -> StoredResponse | None:
        return self._responses.get(response_id)

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """Returns False if the response is too large to store."""
        return self._responses.put(response_id, response, response.size)

    def remove(self, response_id: str) -> None:
        self._responses.discard(response_id)
