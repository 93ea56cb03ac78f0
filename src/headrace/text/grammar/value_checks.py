"""Checks each JSON value that a request finishes, if its schema has a keyword that the grammar does not enforce."""

from llguidance import LLMatcher

from headrace.core.errors import Field, SchemaViolationError
from headrace.text.grammar.budget import ValueCheck
from headrace.text.grammar.json_schema.checker import check
from headrace.text.grammar.limits import GrammarError


def verify_checks(checks: dict[str, ValueCheck]) -> None:
    """Raises if the checker cannot use one of the schemas, so that the request fails before it generates anything."""
    for schema in dict.fromkeys(each.schema for each in checks.values()):
        if problem := check(schema, None).problem:
            raise GrammarError(problem)


class ValueChecker:
    """Follows the values of one request. llguidance *captures* a value, which means that it records the value's text.

    Verdicts are remembered, because speculative decoding passes over the same tokens again.
    """

    def __init__(self, field: str, checks: dict[str, ValueCheck]) -> None:
        self._field = field
        self._checks = checks
        self._problems: dict[tuple[str, bytes], str | None] = {}
        self._seconds = 0.0
        self.may_end_in_number = any(each.may_be_number for each in checks.values())

    def violation(self, matcher: LLMatcher) -> SchemaViolationError | None:
        """Returns the error for the first invalid value that the matcher has captured. Blocks while it checks."""
        for capture in matcher.get_captures():
            name, text = capture
            if capture not in self._problems:
                self._problems[capture], seconds = check(self._checks[name].schema, text.decode())
                self._seconds += seconds
            if problem := self._problems[capture]:
                details = f": in {self._checks[name].subject}, {problem}."
                return SchemaViolationError(("The output does not satisfy ", Field(self._field), details))
        return None

    def take_seconds(self) -> float:
        """Returns the CPU time that checks have taken since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
