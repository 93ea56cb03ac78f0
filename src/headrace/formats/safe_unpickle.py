"""Unpickles without running code: each allowed name resolves to a class that only records how it was used."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import IO, Any, ClassVar, Final, Self

STORAGE_DTYPES: Final = {
    "BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32", "DoubleStorage": "float64",
    "LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16", "CharStorage": "int8",
    "ByteStorage": "uint8", "BoolStorage": "bool",
}  # fmt: skip
_CONTAINERS: Final = {("builtins", "list"): list, ("collections", "OrderedDict"): OrderedDict}


class RefusedPickleError(pickle.UnpicklingError):
    """The pickle may be well formed, but asks for something that is not allowed."""


class Record:
    """A call that a pickle would have made: its name, its arguments, and the state set on its result."""

    __match_args__ = ("name", "args")
    name: str
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        record = super().__new__(cls)
        record.name, record.args = cls.__name__, args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _followed_by(opcode: bytes, check: Callable[[Any], None]) -> Callable[[Any], None]:
    def load(unpickler: Any) -> None:
        pickle._Unpickler.dispatch[opcode[0]](unpickler)
        check(unpickler)

    return load


class _Unpickler(pickle._Unpickler):
    """Resolves only the allowed names.

    It extends the pure-Python unpickler, which lets other threads take the GIL. The C unpickler would also allocate
    gigabytes for a large memo index.
    """

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Collection[str]], max_tuple_items: int | None) -> None:
        super().__init__(file)
        self._allowed, self._max_tuple_items = allowed, max_tuple_items

    def find_class(self, module: str, name: str) -> type:
        if name in self._allowed.get(module, ()):
            if container := _CONTAINERS.get((module, name)):
                return container
            # Each lookup makes a new class, so that a pickle cannot alter anything that outlives it.
            return type(name, (Record,), {})
        raise RefusedPickleError(f"the pickle names {f'{module}.{name}'[:200]!r}, which is not on the allowlist")

    def persistent_load(self, identity: Any) -> Any:
        return identity

    def _load_bytearray(self: Any) -> None:
        # The base class allocates the stated length before it reads anything.
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _check_tuple(self: Any) -> None:
        if self._max_tuple_items is None:
            return
        items = [self.stack[-1]]
        for item in items:  # the list grows as nested tuples are found
            if isinstance(item, tuple):
                items += item
            if len(items) > self._max_tuple_items:
                raise RefusedPickleError(f"the pickle has a tuple of over {self._max_tuple_items} nested items")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.TUPLE[0]: _followed_by(pickle.TUPLE, _check_tuple),
        pickle.TUPLE1[0]: _followed_by(pickle.TUPLE1, _check_tuple),
        pickle.TUPLE2[0]: _followed_by(pickle.TUPLE2, _check_tuple),
        pickle.TUPLE3[0]: _followed_by(pickle.TUPLE3, _check_tuple),
    }


def load_records(file: IO[bytes], allowed: Mapping[str, Collection[str]], max_tuple_items: int | None = None) -> Any:
    """Reads one pickle as `Record`s, and leaves the file at its end.

    `allowed` maps each module to the names that the pickle may use from it. `max_tuple_items` bounds a tuple together
    with the tuples inside it. Without that bound, hashing a dictionary's key can overflow the stack or never end.
    """
    return _Unpickler(file, allowed, max_tuple_items).load()
