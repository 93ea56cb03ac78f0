"""An engine as the service sees it."""

from collections.abc import Callable
from typing import Protocol

from headrace.core.info import EngineInfo
from headrace.core.messages import EngineUpdate, Message

# Called from any thread, in order, after every change. It must be quick, and must not call `send`.
Deliver = Callable[[EngineUpdate], None]


class EngineHandle(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def failure(self) -> str | None:
        """Why the engine no longer serves, if it does not. Its requests have then all been answered."""

    def send(self, message: Message) -> None:
        """Safe from any thread, and never waits for a step. Every request sent gets exactly one ending."""

    def close(self) -> None:
        """Abort what is live and wait for the step in flight. Calling it again does nothing."""
