"""Headrace: a fast language-model server that loses no request."""

from typing import TYPE_CHECKING

from headrace.core.errors import HeadraceError, InvalidRequestError, LaunchError, RequestError

if TYPE_CHECKING:
    from headrace.api.python.engine import Engine

__version__ = "0.1.0"

__all__ = ["Engine", "HeadraceError", "InvalidRequestError", "LaunchError", "RequestError", "__version__"]


def _load_lazily(name: str) -> object:
    """`Engine` takes time to import, which `headrace --help` should not spend."""
    if name == "Engine":
        from headrace.api.python.engine import Engine

        return Engine
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")


if not TYPE_CHECKING:  # a checker that saw it would pass any misspelt name
    __getattr__ = _load_lazily
