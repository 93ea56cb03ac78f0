from headrace.service.outputs.response_store import ResponseStore, StoredResponse
from headrace.service.protocol import limits


def sized(size):
    return StoredResponse(b"r", b"m" * (size - 1))


def kept(store):
    return "".join(name for name in "abcd" if store.get(name))


def test_the_least_recently_used_goes_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES", 2)
    store = ResponseStore()
    assert store.add("a", sized(1)) and store.add("b", sized(1)) and store.get("a") and store.add("c", sized(1))
    assert kept(store) == "ac"


def test_bytes_are_bounded_and_one_that_cannot_fit_displaces_none(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 10)
    store = ResponseStore()
    assert [store.add(name, sized(size)) for name, size in zip("abcd", (4, 4, 6, 11), strict=True)][-1] is False
    assert kept(store) == "bc"
    store.remove("c")
    assert store.add("d", sized(6)) and kept(store) == "bd"


def test_items_outlive_an_evicted_response_and_have_their_own_bound(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_RESPONSES", 1)
    monkeypatch.setattr(limits, "MAX_STORED_ITEM_BYTES", 4)
    store = ResponseStore()
    for name in "abc":
        store.add(name, sized(1))
        store.add_items(name, {name: b"12"})
        store.get_item("a")
    assert kept(store) == "c" and [store.get_item(name) for name in "abc"] == [b"12", None, b"12"]


def test_a_deleted_response_takes_only_its_own_items_with_it():
    store = ResponseStore()
    for name, items in ("a", {"x": b"1"}), ("b", {"x": b"2", "y": b"3"}):
        store.add(name, sized(1))
        store.add_items(name, items)
    store.remove("b")
    store.add_items("b", {"z": b"4"})
    assert [store.get_item(name) for name in "xyz"] == [b"1", None, None]
