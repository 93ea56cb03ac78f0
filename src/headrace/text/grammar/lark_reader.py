"""Parses a client's Lark grammar, in the subset that OpenAI's custom tools take.

The grammar is not passed to llguidance as it is, because a call may need its characters escaped. A grammar without
recursion becomes one regular expression, so a terminal may end wherever the rest of the text can then be parsed. In a
recursive grammar each terminal is a lexeme and takes the longest match, as it does in llguidance's own Lark.
"""

import re
import sys
from typing import Final

from headrace.text.grammar.ebnf import link_rules, repeated
from headrace.text.grammar.limits import MAX_DEPTH, TOO_DEEP, GrammarError
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.rule_parser import RuleParser
from headrace.text.grammar.rust_regex import read_rust_regex
from headrace.text.grammar.tree import (
    Alternatives,
    Concat,
    Node,
    Repeat,
    chars,
    choice,
    concat,
    is_regular,
    lexeme,
    optional,
    rewrite,
)

_NAME: Final = r"[A-Za-z_]\w*+(?:-\w++)*+"
_STRING: Final = r'(?:[^"\\\r\n]|\\.)*+'
_TOKEN: Final = re.compile(
    rf"""(?P<space>(?:[\s\ufeff]|(?:\#|//)[^\r\n]*+|->[ \t]*+{_NAME})++)  # An alias only names a node of Lark's tree.
      | [?!]{{0,2}}(?P<head>{_NAME})(?:\.-?\d++)?[ \t]*+:
      | (?P<name>{_NAME})
      | "(?P<low>{_STRING})"[ \t]*+\.\.[ \t]*+"(?P<high>{_STRING})"
      | "(?P<string>{_STRING})"(?P<any_case>i\b)?
      | /(?P<regex>(?:[^/\\\r\n]|\\.)++)/(?P<flags>[imsux]*+)
      | (?P<repeat>[*+?]|\{{\s*+(?:\d{{1,18}}\s*+(?:,\s*+\d{{0,18}})?|,\s*+\d{{1,18}})\s*+\}})
      | ~[ \t]*+(?P<least>\d{{1,18}})(?:[ \t]*+\.\.[ \t]*+(?P<most>\d{{1,18}}))?
      | %import(?P<imported>[^\r\n\#/]*+)
      | (?P<directive>%\w++)
      | (?P<sign>.)
      | (?P<end>\Z)""",
    re.VERBOSE | re.ASCII,
)
_IMPORT: Final = re.compile(r"common(?:\.(?P<one>\w++)(?:\s*+->\s*+(?P<alias>\w++))?|\s*+\((?P<many>[\w\s,]++)\))")
_CHAR: Final = re.compile(r'\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\[bfnrt"\\/]|.')
_ESCAPES: Final = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_CLOSERS: Final = {"(": ")", "[": "]"}
_SYNTAX_ERRORS: Final = {
    '"': "a string is not closed",
    "/": "a regular expression is not closed",
    "<": "special tokens are not supported",
    "{": "templates are not supported",
    "": "the grammar ends too soon",
}
_IGNORED: Final = "%ignore"
_MAX_WRITTEN_SIZE: Final = 5_000_000

_EXPONENT: Final = r"[eE][+-]?\d+"
_DECIMAL: Final = r"(\d+\.\d*|\.\d+)"
_FLOAT: Final = rf"(\d+{_EXPONENT}|{_DECIMAL}({_EXPONENT})?)"
# The terminals of Lark's `common` library.
_COMMON: Final = {
    "CNAME": r"[A-Za-z_][A-Za-z_\d]*",
    "CPP_COMMENT": "//.*",
    "CR": r"\r",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "DECIMAL": _DECIMAL,
    "DIGIT": r"\d",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "FLOAT": _FLOAT,
    "HEXDIGIT": r"[\dA-Fa-f]",
    "INT": r"\d+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "NUMBER": rf"\d+|{_FLOAT}",
    "SH_COMMENT": "#.*",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_INT": r"[+-]?\d+",
    "SIGNED_NUMBER": rf"[+-]?(\d+|{_FLOAT})",
    "SQL_COMMENT": "--.*",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


def read_lark(text: str) -> Node:
    parser = _LarkParser(text)
    root = link_rules(parser.rules, parser.read(), "start")
    # A few rules that each use the next twice would keep llguidance busy for all of its time limit.
    sizes: dict[Node, int] = {}
    if any(_written_size(rule.body, sizes) > _MAX_WRITTEN_SIZE for rule in parser.rules.values()):
        raise GrammarError(f"a rule has over {_MAX_WRITTEN_SIZE:,} items once the rules in it are written out")
    if is_regular(root):
        return root
    terminals = {*parser.patterns, *(rule.body for name, rule in parser.rules.items() if name.isupper())}
    return rewrite(root, lambda node: lexeme(node) if node in terminals and is_regular(node) else None)


def _written_size(node: Node, sizes: dict[Node, int]) -> int:
    if isinstance(node, Concat | Alternatives) and node not in sizes:
        sizes[node] = sum(_written_size(item, sizes) for item in node.items)
    return _written_size(node.item, sizes) if isinstance(node, Repeat) else sizes.get(node, 1)


class _LarkParser(RuleParser):
    """Rules and terminals become the same nodes, but `%ignore` applies only between the items of a rule."""

    def __init__(self, text: str) -> None:
        super().__init__(text, _TOKEN, _SYNTAX_ERRORS)
        self.patterns: list[Node] = []  # the node of each string, range and regular expression
        self._may_ignore = _IGNORED in text
        self._bodies: dict[str, Node] = {}
        self._in_rule = False

    def read(self) -> dict[str, Node]:
        ignored: list[Node] = []
        while (token := self._token)["end"] is None:
            if token["imported"] is not None:
                self._import(token["imported"].strip())
                self._advance()
                continue
            if token["directive"] not in (None, _IGNORED):
                raise self._error(f"`{token[0][:40]}` is not supported")
            if not (name := token["head"]) and not token["directive"]:
                raise self._unexpected()
            if name in self._bodies:
                raise self._error(f"`{name[:80]}` is defined twice")
            self._in_rule = bool(name) and not name.isupper()
            self._advance()
            body = self._choice(depth=0)
            if name:
                self._bodies[name] = body
            else:
                ignored.append(body)
        if self._may_ignore and "start" in self._bodies:
            self._bodies[_IGNORED] = Repeat(Alternatives(ignored), 0, None) if ignored else Concat([])
            self._bodies["start"] = Concat([self.rules[_IGNORED], self._bodies["start"]])
        return self._bodies

    def _import(self, source: str) -> None:
        if not (found := _IMPORT.fullmatch(source)):
            raise self._error("only terminals of `common` can be imported")
        for name in (found["one"] or found["many"]).replace(",", " ").split():
            if name not in _COMMON:
                raise self._error(f"`common` has no terminal `{name[:80]}`")
            self._bodies.setdefault(found["alias"] or name, read_regex(_COMMON[name]))

    def _choice(self, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self._error(TOO_DEEP)
        branches: list[list[Node]] = [[]]
        while (token := self._token).lastgroup not in ("head", "imported", "directive", "end"):
            if token["sign"] in _CLOSERS.values():
                break
            if token["sign"] == "|":
                branches.append([])
            elif branches[-1] and (token["repeat"] or token["least"]):
                bounds = token["repeat"] or f"{{{token['least']},{token['most'] or token['least']}}}"
                branches[-1].append(repeated(branches[-1].pop(), bounds))
            else:
                branches[-1].append(self._atom(depth))
            self._advance()
        return choice([concat(items) for items in branches])

    def _atom(self, depth: int) -> Node:
        token = self._token
        if closer := _CLOSERS.get(token["sign"]):
            self._advance()
            group = self._choice(depth + 1)
            if self._token["sign"] != closer:
                raise self._error(f"a `{closer}` is missing")
            return group if closer == ")" else optional(group)
        if token["name"] and not token["name"].isupper():
            return self.rules[token["name"]]
        if not token["name"] and all(token[kind] is None for kind in ("low", "string", "regex")):
            raise self._unexpected()
        try:
            terminal = self.rules[token["name"]] if token["name"] else _pattern(token)
        except GrammarError as error:
            raise self._error(str(error)) from None
        if not token["name"]:
            self.patterns.append(terminal)
        return Concat([terminal, self.rules[_IGNORED]]) if self._may_ignore and self._in_rule else terminal


def _pattern(token: re.Match[str]) -> Node:
    """Returns the node for a regular expression, a string or a range of characters."""
    if token["regex"]:
        return read_rust_regex(f"(?{token['flags']}){token['regex']}" if token["flags"] else token["regex"])
    if token["string"] is not None:
        text = _unescape(token["string"])
        if token["any_case"]:
            return read_regex(f"(?ai){re.escape(text)}")
        return concat([chars([(code, code)]) for code in map(ord, text)])
    low, high = _unescape(token["low"]), _unescape(token["high"])
    if len(low) != 1 or len(high) != 1 or low > high:
        raise GrammarError("a range must run from one character to a later one")
    return chars([(ord(low), ord(high))])


def _unescape(source: str) -> str:
    """Returns the text of a string literal. As in Lark, the backslash of an unknown escape is kept."""

    def decode(found: re.Match[str]) -> str:
        if len(char := found[0]) <= 2:
            return _ESCAPES.get(char[1], char[1]) if len(char) == 2 else char
        if (code := int(char[2:], 16)) > sys.maxunicode:
            raise GrammarError(f"`{char}` is not a character")
        return chr(code)

    return _CHAR.sub(decode, source)
