"""An engine as the service sees it."""

from collections.abc import Callable
from typing import Protocol

from headrace.core.info import EngineInfo
from headrace.core.messages import EngineUpdate, Message

# Called from any thread, in order, after every change. The callback must be quick, and must not call `send`.
Deliver = Callable[[EngineUpdate], None]


class EngineHandle(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped, or None while it serves. Once it has stopped, every request is answered."""

    def send(self, message: Message) -> None:
        """Sends a message, from any thread and without waiting for a step. Every request gets one final output."""

    def close(self) -> None:
        """Aborts the live requests, and waits for the in-flight step. A second call does nothing."""
