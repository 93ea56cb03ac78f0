"""Maps a client's priority to the engine's, in which higher always runs first, and to a metric label."""

from typing import Final

from msgspec import Struct

from headrace.config.model_args import ModelArgs

MAX_LABELS: Final = 32
_LOWEST: Final = -(2**63)
_HIGHEST: Final = 2**63 - 1


class Priority(Struct, frozen=True):
    rank: int = 0  # the engine's priority, where higher runs first
    label: str = ""  # the value of the metrics' `priority` label
    given: int | None = None  # the value from the caller, or from `--default-priority-value`


class Priorities:
    def __init__(self, args: ModelArgs) -> None:
        self.enabled = args.enable_priority_scheduling
        self._low_first = args.schedule_low_priority_values_first
        worst = _HIGHEST if self._low_first else _LOWEST
        self._given_default = args.default_priority_value
        self._default = worst if args.default_priority_value is None else args.default_priority_value
        self.labels = [str(self._default)] if self.enabled else []  # every label used so far

    def resolve(self, given: int | None) -> Priority:
        if not self.enabled:
            return Priority()
        value = self._default if given is None else given
        given = self._given_default if given is None else given
        # If low values go first, the order is reversed with `~value`. Unlike `-value`, that fits in 64 bits even for
        # the lowest value.
        return Priority(~value if self._low_first else value, self._label(str(value)), given)

    def _label(self, label: str) -> str:
        if label not in self.labels and len(self.labels) >= MAX_LABELS:
            label = "other"
        if label not in self.labels:
            self.labels.append(label)
        return label
