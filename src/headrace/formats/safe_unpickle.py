"""Unpickles without running code: each allowed name resolves to a class that only records how it was used.

A pickle can refer to a large object many times, at two bytes each. Nothing here copies or hashes such an object, so
time and memory grow only with the pickle's size.
"""

import pickle
from collections.abc import Callable, Collection, Mapping
from typing import IO, Any, ClassVar, Final, Self

STORAGE_DTYPES: Final = {
    "BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32", "DoubleStorage": "float64",
    "LongStorage": "int64", "IntStorage": "int32", "ShortStorage": "int16", "CharStorage": "int8",
    "ByteStorage": "uint8", "BoolStorage": "bool",
}  # fmt: skip
_MAX_ARGUMENTS: Final = 32  # torch's largest rebuild function takes 15
# Sets hash their items, and `PUT` takes a memo index of any size, which could be chosen to collide. torch writes none.
_UNUSED_OPCODES: Final = frozenset(pickle.EMPTY_SET + pickle.ADDITEMS + pickle.FROZENSET + pickle.PUT)


class RefusedPickleError(pickle.UnpicklingError):
    """The pickle may be well formed, but asks for something that is not allowed."""


class Record:
    """A call that a pickle would have made: its name, its arguments, and the state set on its result."""

    __match_args__ = ("name", "args")
    name: str
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        if len(args) > _MAX_ARGUMENTS:
            raise RefusedPickleError(f"the pickle calls {cls.__name__} with {len(args)} arguments")
        record = super().__new__(cls)
        record.name, record.args = cls.__name__, args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _OrderedDict(dict[str, Any]):
    """Starts empty, and drops the attributes that a state dict has beside its items."""

    def __init__(self) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass


class _List:
    """multiprocessing pickles `dict.items()` as a call of `list` on a list, so the argument is already the result."""

    def __new__(cls, items: Any) -> Any:
        return items


_CONTAINERS: Final = {("builtins", "list"): _List, ("collections", "OrderedDict"): _OrderedDict}


def _with_string_keys(opcode: bytes, keys: slice) -> Callable[[Any], None]:
    """Checks the `keys` on the stack first. Hashing a nested tuple can overflow the C stack, or never end."""

    def load(unpickler: Any) -> None:
        if not all(isinstance(key, str) for key in unpickler.stack[keys]):
            raise RefusedPickleError("the pickle has a dictionary whose keys are not strings")
        pickle._Unpickler.dispatch[opcode[0]](unpickler)

    return load


class _Unpickler(pickle._Unpickler):
    """Resolves only the allowed names.

    It extends the pure-Python unpickler, which lets other threads take the GIL. The C unpickler would also allocate
    gigabytes for a large memo index.
    """

    def __init__(self, file: IO[bytes], allowed: Mapping[str, Collection[str]]) -> None:
        super().__init__(file)
        self._allowed = allowed
        # Each pickle gets its own classes, so that it cannot alter anything that outlives it.
        self._classes: dict[tuple[str, str], type] = {}

    def find_class(self, module: str, name: str) -> type:
        if name not in self._allowed.get(module, ()):
            raise RefusedPickleError(f"the pickle names {f'{module}.{name}'[:200]!r}, which is not on the allowlist")
        if (module, name) not in self._classes:
            self._classes[module, name] = type(name, (_CONTAINERS.get((module, name), Record),), {})
        return self._classes[module, name]

    def persistent_load(self, identity: Any) -> Any:
        return identity

    def _load_bytearray(self: Any) -> None:
        # The base class allocates the stated length before it reads anything.
        self.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _load_build(self: Any) -> None:
        # The base class copies the state into any object that has no `__setstate__`.
        state = self.stack.pop()
        self.stack[-1].__setstate__(state)

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **{opcode: load for opcode, load in pickle._Unpickler.dispatch.items() if opcode not in _UNUSED_OPCODES},
        pickle.BYTEARRAY8[0]: _load_bytearray,
        pickle.BUILD[0]: _load_build,
        pickle.SETITEM[0]: _with_string_keys(pickle.SETITEM, slice(-2, -1)),
        pickle.SETITEMS[0]: _with_string_keys(pickle.SETITEMS, slice(None, None, 2)),
        pickle.DICT[0]: _with_string_keys(pickle.DICT, slice(None, None, 2)),
    }


def load_records(file: IO[bytes], allowed: Mapping[str, Collection[str]]) -> Any:
    """Reads one pickle as `Record`s, and leaves the file at its end.

    `allowed` maps each module to the names that the pickle may use from it.
    """
    return _Unpickler(file, allowed).load()
