"""An engine as the service sees it."""

from collections.abc import Callable
from typing import Protocol

from headrace.core.info import EngineInfo
from headrace.core.messages import EngineUpdate, Message

# The callback that gets an `EngineUpdate` after every change. It may run on any thread, including one that is calling
# `send`, but the updates arrive one at a time and in order. It must be quick, and must not call `send`.
Deliver = Callable[[EngineUpdate], None]


class EngineHandle(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped, or None while it serves.

        When the engine stops, every open request gets a final output with an error, and so does every later one.
        """

    def send(self, message: Message) -> None:
        """Sends a message, from any thread and without waiting for a step. Every request gets one final output."""

    def close(self) -> None:
        """Aborts the live requests, and waits for the in-flight step. A second call does nothing."""
