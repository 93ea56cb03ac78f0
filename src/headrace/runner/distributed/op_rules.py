"""Class attributes that stand in for operations of `ShardOps` and `GatheredOps`, and forward or refuse them."""

from collections.abc import Callable
from typing import Any, NoReturn


class _Rule:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name


class RankLocal(_Rule):
    """The operation needs no communication, so the rank's own backend, `local_ops`, runs it unchanged."""

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else getattr(instance.local_ops, self._name)


class Unsupported(_Rule):
    """Calling the operation raises `NotImplementedError` with `reason`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __get__(self, instance: object, owner: type) -> Callable[..., NoReturn]:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"{owner.__name__}.{self._name} is not supported: {self._reason}")

        return refuse
