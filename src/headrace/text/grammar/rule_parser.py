"""The base class of the parsers of GBNF and Lark."""

import re
from collections import defaultdict
from collections.abc import Mapping

from headrace.text.grammar.limits import GrammarError
from headrace.text.grammar.tree import Concat, Rule


class RuleParser:
    """A recursive-descent parser. `rules` gets an empty `Rule` for each name when it is first mentioned.

    `token` matches one token, or text to skip in its group `space`. `syntax_errors` explains a token that is out of
    place.
    """

    def __init__(self, text: str, token: re.Pattern[str], syntax_errors: Mapping[str, str]) -> None:
        self.rules: defaultdict[str, Rule] = defaultdict(lambda: Rule(Concat([])))
        self._syntax_errors = syntax_errors
        self._tokens = (each for each in token.finditer(text) if not each["space"])
        self._token = next(self._tokens)

    def _advance(self) -> None:
        self._token = next(self._tokens)

    def _unexpected(self) -> GrammarError:
        return self._error(self._syntax_errors.get(self._token[0], f"`{self._token[0][:40]}` is out of place"))

    def _error(self, cause: str) -> GrammarError:
        line = self._token.string.count("\n", 0, self._token.start()) + 1
        return GrammarError(f"on line {line}, {cause}")
