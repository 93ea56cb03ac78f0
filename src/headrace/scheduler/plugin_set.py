"""A scheduler's plugins, grouped by role."""

from collections.abc import Sequence
from typing import TypeVar

from headrace.scheduler.plugin import (
    ChunkLimit,
    DecodeStrategy,
    KvConnector,
    Lifecycle,
    PlainDecoding,
    Plugin,
    QueueGate,
    RequestObserver,
    StepObserver,
)

P = TypeVar("P", bound=Plugin)


class PluginSet:
    """Lists the installed plugins by role, in the order that `install` was given them.

    A plugin that has several roles is in several of the lists.
    """

    def __init__(self) -> None:
        self.install([])

    def install(self, plugins: Sequence[Plugin]) -> None:
        """Replaces all the plugins. Call this before the first request."""
        self._all = plugins
        self.lifecycles = [plugin for plugin in plugins if isinstance(plugin, Lifecycle)]
        self.request_observers = [plugin for plugin in plugins if isinstance(plugin, RequestObserver)]
        self.step_observers = [plugin for plugin in plugins if isinstance(plugin, StepObserver)]
        self.chunk_limits = [plugin for plugin in plugins if isinstance(plugin, ChunkLimit)]
        self.queue_gates = [plugin for plugin in plugins if isinstance(plugin, QueueGate)]
        self.kv_connectors = [plugin for plugin in plugins if isinstance(plugin, KvConnector)]
        strategies = [plugin for plugin in plugins if isinstance(plugin, DecodeStrategy)]
        assert len(strategies) <= 1, f"a scheduler has one decode strategy, not {strategies}"
        self.decode_strategy = strategies[0] if strategies else PlainDecoding()

    def find(self, kind: type[P]) -> P | None:
        return next((plugin for plugin in self._all if isinstance(plugin, kind)), None)
