"""Reads stored responses: the items that a new request refers to, and the pages of `input_items`."""

from typing import Any, Final, cast

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from headrace.api.http.body.large_json import decode_in_pieces
from headrace.api.http.routes.openai.responses.items import Item, item_type, new_item_id
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.service.outputs.response_store import ResponseStore, StoredResponse
from headrace.service.protocol.limits import MAX_BODY_BYTES, check_limit
from headrace.utils.cancellation import check_cancelled

_ONLY_RECENT: Final = "A server keeps only its own most recent ones, in memory"


class _Reply(Struct):
    output: Raw


class InputItems(Struct, frozen=True):
    """A request's whole conversation, with no references left in it."""

    items: list[Item]
    num_earlier: int  # how many items at the start came from `previous_response_id`
    stored_ids: frozenset[str]  # the ids of those items, and of the referenced ones

    def encoded(self) -> bytes:
        """Returns the items for the store, each with an id of its own.

        A client's id is replaced. Another client could guess it, or could use the same one for a different item.
        """
        unused_ids, encoded_items = set(self.stored_ids), []
        for item in self.items:
            check_cancelled()
            kind, item_id = item_type(item), item.get("id")
            if not isinstance(item_id, str) or item_id not in unused_ids:
                item_id = new_item_id(kind)
            unused_ids.discard(item_id)
            encoded_items.append(encode(item | {"id": item_id, "type": kind}))
        return b"[%b]" % b",".join(encoded_items)


class StoredInput:
    """What a request takes from the store: its previous response, and the items that it names with `item_reference`.

    The constructor only looks them up, and must run on the event loop. `resolve` decodes them, on any thread.
    """

    def __init__(self, store: ResponseStore, previous_id: str | None, references: dict[str, list[int]]) -> None:
        self._previous = find_response(store, previous_id, "previous_response_id") if previous_id else None
        self._items = {item_id: _find_item(store, item_id, positions[0]) for item_id, positions in references.items()}
        self._references = references
        # A short request can name one large item many times.
        referenced_bytes = sum(len(self._items[item_id]) * len(references[item_id]) for item_id in references)
        check_limit("input", referenced_bytes, MAX_BODY_BYTES, "bytes of referenced items")
        self.size = referenced_bytes + (self._previous.size if self._previous else 0)

    def resolve(self, given: list[Item]) -> InputItems:
        earlier, items = _history(self._previous) if self._previous else [], given.copy()
        # Each reference is decoded anew, so that the limits count an item as often as it will be stored.
        encoded = {at: self._items[item_id] for item_id, positions in self._references.items() for at in positions}
        for position, item in zip(encoded, _decode_items(b"[%b]" % b",".join(encoded.values())), strict=True):
            items[position] = item
        stored_ids = frozenset(self._references).union(item["id"] for item in earlier)
        return InputItems(earlier + items, len(earlier), stored_ids)


def find_references(items: list[Item]) -> dict[str, list[int]]:
    """Maps the id of each referenced item to the positions of its references."""
    references: dict[str, list[int]] = {}
    for position, item in enumerate(items):
        if item_type(item) == "item_reference":
            if not isinstance(item_id := item.get("id"), str):
                raise InvalidRequestError(f"input[{position}] is an item_reference without an `id`.", "input")
            references.setdefault(item_id, []).append(position)
    return references


def find_response(store: ResponseStore, response_id: str, field: str) -> StoredResponse:
    if (stored := store.get(response_id)) is None:
        raise RequestError(f"There is no response {response_id[:80]!r}. {_ONLY_RECENT}.", 404, field)
    return stored


def lasting_items(items: list[Item]) -> list[Item]:
    """Returns the items that compaction keeps, because they set up the conversation: instructions and loaded tools."""
    lasting = []
    for item in items:
        match item_type(item), item.get("role"):
            case ("message", "system" | "developer") | ("additional_tools" | "configuration_update", _):
                lasting.append(item)
            case "tool_search_output", _:
                loaded = {"type": "additional_tools", "role": "developer", "tools": item["tools"]}
                lasting.append(loaded | {"id": new_item_id("additional_tools")})
    return lasting


def input_page(stored: StoredResponse, after: str, limit: int, descending: bool) -> tuple[dict[str, bytes], bool]:
    """Returns one page of a response's input items, encoded and by id, and whether more follow."""
    items = _decode_items(stored.input_items)
    if descending:
        items.reverse()
    start = next((at + 1 for at, item in enumerate(items) if item["id"] == after), None) if after else 0
    if start is None:
        raise RequestError(f"This response has no input item {after[:80]!r}.", 404, "after")
    page = {item["id"]: encode(in_full_form(item)) for item in items[start : start + limit]}
    return page, start + limit < len(items)


def in_full_form(item: Item) -> Item:
    """Fills in the fields that a request may leave out of an item, but that a reply must have."""
    item = item | {"type": item_type(item), "status": item.get("status") or "completed"}
    match item["type"]:
        case "message":
            parts = item["content"] if isinstance(item["content"], list) else [item["content"]]
            return item | {"content": [_full_part(part, item["role"]) for part in parts]}
        case "reasoning":
            return item | {"summary": item.get("summary") or []}
    return item


def _full_part(part: str | dict[str, Any], role: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": "text", "text": part} if isinstance(part, str) else part
    if fields["type"] == "input_image":
        return fields | {"detail": fields.get("detail") or "auto"}
    if fields["type"] == "refusal":
        return fields
    if role == "assistant":
        return fields | {"type": "output_text", "annotations": fields.get("annotations") or []}
    return fields | {"type": "input_text"}


def _find_item(store: ResponseStore, item_id: str, position: int) -> bytes:
    if (item := store.get_item(item_id)) is None:
        problem = f"input[{position}] is an item_reference to {item_id[:80]!r}, but there is no such item."
        raise RequestError(f"{problem} {_ONLY_RECENT}, so send the item itself.", 404, "input")
    return item


def _decode_items(encoded: bytes) -> list[Item]:
    """Decodes a list of stored items as a request body is decoded: in pieces, and with the same limits on its values.

    Items keep the fields that this server ignores, so their size is not bounded by the context.
    """
    try:
        return cast(list[Item], decode_in_pieces(encoded))
    except RequestError:
        raise RequestError("The stored items hold more JSON values than a request body may.", 413, "input") from None


def _history(stored: StoredResponse) -> list[Item]:
    """Returns the conversation as it stands after a response."""
    items, output = _decode_items(stored.input_items), _decode_items(bytes(decode(stored.reply, type=_Reply).output))
    if not output:  # The turn stays in the conversation, so that the roles still alternate.
        output = [{"id": new_item_id("message"), "role": "assistant", "content": ""}]
    return (lasting_items(items) if item_type(output[0]) == "compaction" else items) + output
