"""Parses GBNF, the `root ::= ...` dialect of xgrammar and llama.cpp."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import Final

from headrace.text.grammar.limits import MAX_DEPTH, TOO_DEEP, GrammarError
from headrace.text.grammar.rule_parser import RuleParser
from headrace.text.grammar.tree import Alternatives, Chars, Concat, Node, Repeat, Rule, chars, choice, concat
from headrace.utils.cancellation import check_cancelled

_TOKEN: Final = re.compile(
    r"""(?P<space>(?:[\s\ufeff]|\#[^\r\n]*)++)
      | (?P<head>[\w-][\w.-]*+)\s*+::=
      | (?P<name>[\w-][\w.-]*+)
      | "(?P<string>(?:[^"\\\r\n]|\\.)*+)"
      | \[(?P<class>(?:[^\]\\\r\n]|\\.)*+)\]
      | (?P<repeat>[*+?]|\{\s*+(?:\d{1,18}\s*+(?:,\s*+\d{0,18})?|,\s*+\d{1,18})\s*+\})
      | (?P<sign>\(=|.)
      | (?P<end>\Z)""",
    re.VERBOSE,
)
_CHAR: Final = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\?."
_ESCAPES: Final = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_REPEATS: Final = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_SYNTAX_ERRORS: Final = {
    '"': "a string is not closed",
    "[": "a character class is not closed",
    "(=": "lookahead is not supported",
    "": "the grammar ends too soon",
}


def read_ebnf(text: str) -> Node:
    parser = _EbnfParser(text, _TOKEN, _SYNTAX_ERRORS)
    return link_rules(parser.rules, parser.read(), "root")


def link_rules(rules: defaultdict[str, Rule], bodies: dict[str, Node], root: str) -> Node:
    """Gives each rule its body, and returns the tree of `root`. A rule stays a `Rule` only if it leads to a cycle."""
    if root not in bodies:
        raise GrammarError(f"it has no rule named `{root}`")
    rule_names = {rules[name]: name for name in bodies}
    for name, rule in rules.items():
        if name not in bodies:
            raise GrammarError(f"the rule `{name}` is not defined")
        rule.body = bodies[name]
    terminating = _fixed_point(list(rule_names), _can_terminate)
    if endless := [name for rule, name in rule_names.items() if rule not in terminating]:
        raise GrammarError(f"the rule `{endless[0]}` can never end")
    # A rule that leads to no recursion is replaced by its body. The body can then become part of a lexeme, which
    # llguidance matches much faster than a rule; see `lexemes.py`.
    inlined = _fixed_point(list(rule_names), lambda body, done: all(rule in done for rule in _rules_in(body)))
    for rule in [*inlined, *(rule for rule in rule_names if rule not in inlined)]:
        rule.body = _inline(rule.body, inlined)
    return _inline(rules[root], inlined)


class _EbnfParser(RuleParser):
    def read(self) -> dict[str, Node]:
        bodies: dict[str, Node] = {}
        while self._token.lastgroup != "end":
            if not (name := self._token["head"]):
                raise self._unexpected()
            if name in bodies:
                raise self._error(f"the rule `{name}` is defined twice")
            self._advance()
            bodies[name] = self._choice(depth=0)
        return bodies

    def _choice(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self._error(TOO_DEEP)
        branches: list[list[Node]] = [[]]
        while self._token.lastgroup not in ("head", "end") and self._token["sign"] != ")":
            if self._token["sign"] == "|":
                branches.append([])
            elif self._token["repeat"] and branches[-1]:
                branches[-1].append(repeated(branches[-1].pop(), self._token["repeat"]))
            else:
                branches[-1].append(self._atom(depth))
            self._advance()
        return choice([concat(items) for items in branches])

    def _atom(self, depth: int) -> Node:
        token = self._token
        match token.lastgroup, token[0]:
            case "name", name:
                return self.rules[name]
            case "string", _:
                code_points = map(self._code_point, re.findall(_CHAR, token["string"]))
                return concat([chars([(code, code)]) for code in code_points])
            case "class", _:
                return self._char_class(token["class"])
            case _, ".":
                return chars([], negated=True)
            case _, "(":
                self._advance()
                group = self._choice(depth + 1)
                if self._token["sign"] != ")":
                    raise self._error("a `)` is missing")
                return group
        raise self._unexpected()

    def _char_class(self, members: str) -> Chars:
        ranges = []
        for first, last in re.findall(f"({_CHAR})(?:-({_CHAR}))?", members.removeprefix("^")):
            low, high = self._code_point(first), self._code_point(last or first)
            if low > high:
                raise self._error(f"the range `{first}-{last}` runs backwards")
            ranges.append((low, high))
        return chars(ranges, negated=members.startswith("^"))

    def _code_point(self, char: str) -> int:
        # Only the hexadecimal escapes, such as `\x41`, are longer than two characters.
        if len(char) > 2 and (code := int(char[2:], 16)) <= sys.maxunicode:
            return code
        if len(char) == 1 or not char[1].isalnum():
            return ord(char[-1])
        if char[1] in _ESCAPES:
            return ord(_ESCAPES[char[1]])
        raise self._error(f"`{char}` is not a known escape")


def repeated(item: Node, token: str) -> Repeat:
    """Applies a repetition such as `*` or `{1,3}` to `item`."""
    bounds = [bound.strip() for bound in _REPEATS.get(token, token)[1:-1].split(",")]
    return Repeat(item, int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None)


def _fixed_point(rules: list[Rule], holds: Callable[[Node, dict[Rule, None]], bool]) -> dict[Rule, None]:
    """Returns the rules for which `holds(body, rules found so far)` eventually becomes true, in the order found.

    The result is a dict used as an ordered set. A rule is tested again only if it uses a newly found rule.
    Short rules are tested first, so that a long rule is not read again for each link of a chain that it uses.
    """
    users = defaultdict(list)
    pending: list[tuple[int, int]] = []  # a heap of each rule's length and index
    for index, rule in enumerate(rules):
        used = list(_rules_in(rule.body))
        heappush(pending, entry := (len(used), index))
        for each in dict.fromkeys(used):
            users[each].append(entry)
    queued = set(pending)
    found: dict[Rule, None] = {}
    while pending:
        check_cancelled()
        queued.remove(entry := heappop(pending))
        if (rule := rules[entry[1]]) not in found and holds(rule.body, found):
            found[rule] = None
            for user in set(users[rule]) - queued:
                heappush(pending, user)
                queued.add(user)
    return found


def _rules_in(node: Node) -> Iterator[Rule]:
    match node:
        case Rule():
            yield node
        case Repeat():
            yield from _rules_in(node.item)
        case Concat(regular=False) | Alternatives(regular=False):
            for item in node.items:
                yield from _rules_in(item)


def _can_terminate(node: Node, terminating: dict[Rule, None]) -> bool:
    match node:
        case Rule():
            return node in terminating
        case Repeat():
            return not node.min_count or _can_terminate(node.item, terminating)
        case Concat(regular=False):
            return all(_can_terminate(item, terminating) for item in node.items)
        case Alternatives(regular=False):
            return any(_can_terminate(item, terminating) for item in node.items)
    return True


def _inline(node: Node, inlined: dict[Rule, None]) -> Node:
    match node:
        case Rule() if node in inlined:
            return node.body
        case Repeat(regular=False):
            return Repeat(_inline(node.item, inlined), node.min_count, node.max_count)
        case Concat(regular=False) | Alternatives(regular=False):
            return type(node)([_inline(item, inlined) for item in node.items])
    return node
