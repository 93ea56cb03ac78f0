"""Stores finished replies of the Responses API, so that a client can fetch or continue one, or refer to its items."""

from collections.abc import Mapping

from msgspec import Struct, field

from headrace.service.protocol import limits
from headrace.utils.lru import Lru


class StoredResponse(Struct, frozen=True):
    """A response and its input, both as encoded JSON, which is immutable and has a known size."""

    reply: bytes
    # The full conversation. Continuing this response therefore works even after the earlier responses were evicted.
    input_items: bytes
    item_ids: set[str] = field(default_factory=set)  # the items that were stored for this response, and go with it

    @property
    def size(self) -> int:
        return len(self.reply) + len(self.input_items)


class ResponseStore:
    """An LRU store of responses, and another of single items. Use it only on the service's event loop.

    An item is stored when the server first tells a client its id. Items are evicted apart from responses, because each
    response holds its whole conversation: a long chat soon evicts its first response, but still refers to that
    response's output on every turn.
    """

    def __init__(self) -> None:
        self._responses: Lru[str, StoredResponse] = Lru(limits.MAX_STORED_BYTES, limits.MAX_STORED_RESPONSES)
        self._items: Lru[str, bytes] = Lru(limits.MAX_STORED_ITEM_BYTES, limits.MAX_STORED_ITEMS)

    def get(self, response_id: str) -> StoredResponse | None:
        return self._responses.get(response_id)

    def get_item(self, item_id: str) -> bytes | None:
        return self._items.get(item_id)

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """Returns False if the response is too large to store."""
        return self._responses.put(response_id, response, response.size)

    def add_items(self, response_id: str, items: Mapping[str, bytes]) -> None:
        """Stores encoded items of a response by id, unless the response itself is not stored."""
        if (response := self.get(response_id)) is None:
            return
        for item_id, item in items.items():
            if self._items.get(item_id) is None and self._items.put(item_id, item, len(item)):
                response.item_ids.add(item_id)

    def remove(self, response_id: str) -> None:
        if (response := self.get(response_id)) is None:
            return
        for item_id in response.item_ids:
            self._items.discard(item_id)
        self._responses.discard(response_id)
