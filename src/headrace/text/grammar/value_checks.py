"""Checks each JSON value that a request finishes, if its schema has a keyword that the grammar does not enforce."""

from llguidance import LLMatcher

from headrace.core.errors import Field, SchemaViolationError
from headrace.text.grammar.budget import ValueCheck
from headrace.text.grammar.json_schema.checker import check
from headrace.text.grammar.limits import GrammarError
from headrace.utils.cancellation import check_cancelled


def verify_checks(checks: dict[str, ValueCheck]) -> None:
    """Raises if the checker cannot use one of the schemas, so that the request fails before it generates anything."""
    for schema in dict.fromkeys(each.schema for each in checks.values()):
        check_cancelled()
        if problem := check(schema, None):
            raise GrammarError(problem)


class ValueChecker:
    """Follows the values of one request. llguidance *captures* a value, which means that it records the value's text.

    The matcher's list of captures only grows, even when tokens are rolled back, so this class keeps its place in that
    list. It also remembers its verdicts, because speculative decoding computes the mask after a number twice.
    """

    def __init__(self, field: str, checks: dict[str, ValueCheck]) -> None:
        self._field = field
        self._checks = checks
        self._problems: dict[tuple[str, bytes], str | None] = {}
        self._num_skipped = 0
        self.checks_numbers = any(each.may_be_number for each in checks.values())

    def new_values(self, matcher: LLMatcher) -> list[tuple[str, bytes]]:
        """Returns the name and the text of each capture since `skip_new_values`."""
        return matcher.get_captures()[self._num_skipped :]

    def skip_new_values(self, matcher: LLMatcher) -> None:
        """Moves past the captures so far, which have been found valid or rolled back."""
        self._num_skipped = len(matcher.get_captures())

    def violation(self, matcher: LLMatcher) -> SchemaViolationError | None:
        """Returns the error for the first of the new values that is invalid. Blocks while it checks."""
        for capture in self.new_values(matcher):
            name, text = capture
            if capture not in self._problems:
                self._problems[capture] = check(self._checks[name].schema, text.decode())
            if problem := self._problems[capture]:
                details = f": in {self._checks[name].subject}, {problem}."
                return SchemaViolationError(("The output does not satisfy ", Field(self._field), details))
        return None
