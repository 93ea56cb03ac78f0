"""Pickles that refer to one large object again and again."""

import io
import pickle
import tracemalloc
from contextlib import suppress

import pytest

from headrace.formats.safe_unpickle import RefusedPickleError, load_records

ALLOWED = {"builtins": {"list"}, "collections": {"OrderedDict"}, "torch": {"Size"}}
COUNT = 1000
ITEMS = b"(" + b"N" * COUNT
PAIRS = b"(" + b"".join(b"\x8c\x04%04dN" % index for index in range(COUNT))


def repeated(first, second, step):
    """Returns a pickle that stores two objects, and then applies `step` to them many times."""
    return first + b"q\0" + second + b"q\1(" + (b"h\0" + step) * COUNT + b"l."


@pytest.mark.parametrize(
    "pickled",
    [
        repeated(b"\x8c\x05torch", b"\x8c\x04Size", b"h\1" + pickle.STACK_GLOBAL),
        repeated(b"ctorch\nSize\n", ITEMS + b"t", b"h\1R"),
        repeated(b"cbuiltins\nlist\n", ITEMS + b"l\x85", b"h\1R"),
        repeated(b"ccollections\nOrderedDict\n", PAIRS + b"d\x85", b"h\1R"),
        repeated(b"ccollections\nOrderedDict\n", PAIRS + b"d", b")Rh\1b"),
    ],
    ids=["classes", "arguments", "list", "dictionary", "attributes"],
)
def test_memory_grows_only_with_the_pickle(pickled):
    tracemalloc.start()
    try:
        with suppress(RefusedPickleError, TypeError):
            load_records(io.BytesIO(pickled), ALLOWED)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * len(pickled)


@pytest.mark.parametrize("form", [b"}%bNs.", b"}(%bNu.", b"(%bNd."])
def test_a_nested_tuple_is_never_hashed(form):
    with pytest.raises(RefusedPickleError, match="keys are not strings"):
        load_records(io.BytesIO(form % (b")" + (pickle.DUP + pickle.TUPLE2) * 100)), ALLOWED)
