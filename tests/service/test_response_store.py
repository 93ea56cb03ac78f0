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
