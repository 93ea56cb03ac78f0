"""Finished responses, kept so that a client can fetch one or go on from it."""

from collections import OrderedDict

from msgspec import Struct

from headrace.service import limits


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
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._bytes = 0

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """False if it is too large to keep."""
        if response.size > limits.MAX_STORED_BYTES:
            return False
        self._responses[response_id] = response
        self._bytes += response.size
        while len(self._responses) > limits.MAX_STORED_RESPONSES or self._bytes > limits.MAX_STORED_BYTES:
            self.remove(next(iter(self._responses)))
        return True

    def remove(self, response_id: str) -> None:
        self._bytes -= self._responses.pop(response_id).size
