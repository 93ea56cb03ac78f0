"""Typed access to the keys in a GGUF file's header that describe its model."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from headrace.core.errors import LaunchError
from headrace.formats.gguf.header import GgufHeader, damaged, unsupported

_REQUIRED: Final[Any] = object()


class Metadata:
    """The keys under one prefix, such as "qwen3.", named without the prefix.

    Each method marks its key as understood. A key that is never asked for might change the model's output, so
    `reject_unread` refuses the file. A key without a default is required.
    """

    def __init__(self, header: GgufHeader, prefix: str) -> None:
        self._path, self._prefix, self._values = header.path, prefix, header.under(prefix)
        self._unread = set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Returns the key's value, which must fit the type `kind`."""
        if key not in self._values:
            if default is _REQUIRED:
                raise damaged(self._path, f"it has no {self._prefix}{key}")
            return default
        self._unread.discard(key)
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError:
            raise self.unsupported(key) from None

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """Returns an integer that may be zero."""
        value: int = self.get(key, int, default)
        if value < 0:
            raise self.unsupported(key)
        return value

    def size(self, key: str, default: int = _REQUIRED) -> int:
        """Returns an integer that the file may not set to zero."""
        if not (value := self.count(key, default)) and key in self:
            raise self.unsupported(key, "one positive number")
        return value

    def per_layer(self, key: str, num_layers: int, default: int = _REQUIRED) -> list[int]:
        """Returns a value for each layer. The file has a list, or one value that applies to all layers."""
        value = self.get(key, int | bool | list[int | bool], default)
        values = value[:num_layers] if isinstance(value, list) else [value] * num_layers
        if len(values) < num_layers or min(values) < 0:
            raise self.unsupported(key)
        return list(map(int, values))

    def uniform(self, key: str, default: int = _REQUIRED) -> int:
        """Returns a size that all layers share. In a list of sizes, a zero marks a layer to which it does not apply."""
        value = self.get(key, int | list[int], default)
        sizes = set(value if isinstance(value, list) else [value]) - {0}
        if len(sizes) > 1 or min(sizes, default=0) < 0:
            raise self.unsupported(key, "one positive number")
        return int(max(sizes, default=0))

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Returns the values of those keys of `names` that the file has, under their new names."""
        return {name: self.get(key, Any) for key, name in names.items() if key in self}

    def expect(self, key: str, *values: object) -> None:
        """Accepts the key only if it is absent or has one of `values`."""
        if key in self and self.get(key, Any) not in values:
            raise self.unsupported(key)

    def ignore(self, *keys: str) -> None:
        self._unread.difference_update(keys)

    def reject_unread(self, neutral: Mapping[str, object]) -> None:
        """Refuses any key that was not asked for, unless it has the value in `neutral`, which has no effect."""
        for key in sorted(self._unread):
            if key not in neutral or self._values[key] != neutral[key]:
                raise self.unsupported(key)

    def unsupported(self, key: str, supported: str | None = None) -> LaunchError:
        setting = f"= {self._values[key]!r:.80}" if key in self else "left unset"
        return unsupported(self._path, f"{self._prefix}{key} {setting}", supported)
