"""Reads `--allowed-origins`."""

import re
from collections.abc import Iterable
from typing import Final

from headrace.core.errors import LaunchError

_ORIGIN: Final = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}


def parse_origins(values: Iterable[str]) -> frozenset[str]:
    """Normalizes each origin to the lower-case form of a browser's `Origin` header."""
    return frozenset(map(_parse_origin, values))


def _parse_origin(value: str) -> str:
    if "*" in value or value == "null":
        raise LaunchError(
            f"--allowed-origins cannot be {value!r}, which would let in pages that are not yours. "
            "Name each origin, or set --api-key to serve any page that has the key."
        )
    match = _ORIGIN.fullmatch(value.lower())
    if match is None or int(match[3] or 0) > 65535:
        raise LaunchError(
            f"--allowed-origins cannot be {value!r}. Give scheme://host or scheme://host:port with no path, "
            "such as http://localhost:5173 or tauri://localhost, and put spaces between origins."
        )
    scheme, host, port = match.groups()
    if port is None or int(port) == _DEFAULT_PORTS.get(scheme):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{int(port)}"
