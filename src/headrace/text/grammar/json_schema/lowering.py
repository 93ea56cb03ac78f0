"""Builds the schema that llguidance gets, which has no combinator but `anyOf`, and no dead end.

Each position in a JSON value, such as a property or an item, must satisfy a set of subschemas. Each such set becomes
one `_Position`, whose options refer to the positions inside them. A document has only so many sets of subschemas, so
this ends even if the schema is recursive. Options that no finite value can complete are then removed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any, Final, NamedTuple

from headrace.text.grammar.budget import OBJECT_BYTES, TooCostlyError, is_simplifying, spend
from headrace.text.grammar.json_schema.automaton import Automaton, Term
from headrace.text.grammar.json_schema.cases import (
    EXCLUDED,
    INEXACT,
    NOT_PATTERN,
    TAG,
    Case,
    Cases,
    Subschema,
    listed_values,
    possible_types,
    property_names,
    value_key,
)
from headrace.text.grammar.json_schema.numbers import NumberRules
from headrace.text.grammar.json_schema.patterns import Choice, parse_pattern, whole, write_pattern
from headrace.text.grammar.json_schema.strings import (
    NOTHING,
    StringRules,
    intersection,
    is_writable,
    other_than,
    restrict_to_alphabet,
)
from headrace.text.grammar.limits import GrammarError
from headrace.text.schemas import Schema, type_of

_MAX_ORDERS: Final = 120  # the orders in which the items of a set may come, which is enough for five values
_MAX_KEY_SETS: Final = 256  # the sets of optional properties that are listed to enforce a count of properties
_MAX_KEY_CLASSES: Final = 16
_MAX_ITEMS: Final = 10**9
_STRING: Final[Schema] = {"type": "string"}
_STRING_KEYWORDS: Final = ("minLength", "maxLength", "pattern", "format", NOT_PATTERN, EXCLUDED)


class Lowered(NamedTuple):
    schema: Schema
    is_exact: bool  # whether every value that `schema` allows satisfies the document
    may_be_number: bool


@dataclass(eq=False, slots=True)
class _Position:
    schemas: list[Subschema]
    options: list["_Option"] = field(default_factory=list)
    is_possible: bool = False  # whether some finite value fits


@dataclass(eq=False, slots=True)
class _Option:
    schema: Schema  # for llguidance, except that its subschemas are `_Position`s
    # The option has a value once each of these lists has a possible position.
    needs: list[list[_Position]] = field(default_factory=list)


class _KeyClass(NamedTuple):
    """The unlisted keys of an object that match the same entries of `patternProperties`."""

    terms: list[Term]
    patterns: frozenset[str]


def lower(document: Schema) -> Lowered:
    """Lowers a document in normal form. Raises `GrammarError` if no value can satisfy it."""
    return _Lowering(document).run()


class _Lowering:
    def __init__(self, document: Schema) -> None:
        self._document = document
        self._cases = Cases(document)
        self._is_exact = True
        self._positions: list[_Position] = []
        self._by_schemas: dict[tuple[int, ...], _Position] = {}
        self._strings: dict[str, StringRules] = {}
        self._constants: dict[Hashable, Schema] = {}

    def run(self) -> Lowered:
        root = self._position([self._document])
        for position in self._positions:  # Building a position's options may append more positions.
            cases = self._cases.of_all(position.schemas) if position.schemas else []
            position.options = [option for case in cases for option in self._options(case)]
            if not position.schemas:
                position.options.append(_Option({}))
        _remove_dead_ends(self._positions)
        if not root.is_possible:
            raise GrammarError("no value can satisfy the schema")
        is_exact = self._is_exact and all(rules.is_exact for rules in self._strings.values())
        kinds = {option.schema.get("type") for option in root.options}
        return Lowered(_write(root), is_exact, not kinds <= {"array", "object", "string"})

    def _position(self, schemas: Iterable[Subschema]) -> _Position:
        distinct = {id(each): each for each in map(self._cases.target, schemas) if each not in (True, {})}
        if (key := tuple(sorted(distinct))) not in self._by_schemas:
            spend(OBJECT_BYTES * (1 + len(key)))
            self._by_schemas[key] = _Position(list(distinct.values()))
            self._positions.append(self._by_schemas[key])
        return self._by_schemas[key]

    def _options(self, case: Case) -> Iterator[_Option]:
        spend(OBJECT_BYTES * len(case))
        if any(INEXACT in part for part in case):
            self._is_exact = False
        types, listed = possible_types(case), listed_values(case)
        yield from map(_Option, self._scalars(case))
        for kind, build in (("array", self._arrays), ("object", self._objects)):
            if kind in types and listed is None:
                yield from build(case)
            elif kind in types and listed:
                for value in listed.values():
                    if type_of(value) == kind:
                        yield from build((self._constant(value), *case))

    def _constant(self, value: Any) -> Schema:
        """Returns a schema for exactly this value, which describes an array or an object by its members."""
        if (key := value_key(value)) not in self._constants:
            spend(OBJECT_BYTES)
            schema: Schema = {"enum": [value]}
            if isinstance(value, list):
                schema |= {"prefixItems": [{"enum": [each]} for each in value], "minItems": len(value), "items": False}
            else:
                properties = {name: {"enum": [each]} for name, each in value.items()}
                schema |= {"properties": properties, "required": list(value), "additionalProperties": False}
            self._constants[key] = schema
        return self._constants[key]

    def _string_rules(self, case: Case) -> StringRules:
        parts = [{key: part[key] for key in _STRING_KEYWORDS if key in part} for part in case]
        if (key := repr([part for part in parts if part])) not in self._strings:
            self._strings[key] = StringRules(case)
        spend(len(key))
        return self._strings[key]

    def _scalars(self, case: Case) -> Iterator[Schema]:
        types, listed = possible_types(case), listed_values(case)
        numbers = NumberRules(case, is_integer="number" not in types) if "integer" in types else None
        strings = self._string_rules(case) if "string" in types else None
        excluded = [value for part in case for value in part.get(EXCLUDED, ()) if type(value) is bool or value is None]
        values: list[object] = []
        for value in (None, True, False) if listed is None else listed.values():
            match value:
                case None | bool() if type_of(value) in types and value not in excluded:
                    values.append(value)
                case str() if strings and is_writable(value) and strings.allows(value):
                    values.append(value)
                case int() | float() if not isinstance(value, bool) and numbers and numbers.allows(value):
                    values.append(value if "number" in types else int(value))
        if values:
            yield {"enum": values}
        if listed is None and strings and strings.schema:
            yield strings.schema
        if listed is None and numbers:
            yield from numbers.schemas()
            self._is_exact &= numbers.is_exact

    def _arrays(self, case: Case) -> Iterator[_Option]:
        min_items = max((part.get("minItems", 0) for part in case), default=0)
        max_items = min([_MAX_ITEMS, *(part["maxItems"] for part in case if "maxItems" in part)])
        if any("contains" in part or part.get("unevaluatedItems", True) is not True for part in case):
            self._is_exact = False
            min_items = max([min_items, *(part.get("minContains", 1) for part in case if "contains" in part)])
        if min_items > max_items:
            return
        prefixes = [part.get("prefixItems", ()) for part in case]
        rest = [part.get("items", True) for part in case]
        prefix = [
            self._position(
                each[index] if index < len(each) else other for each, other in zip(prefixes, rest, strict=True)
            )
            for index in range(min(max(map(len, prefixes), default=0), max_items))
        ]
        items = self._position(rest)
        if max_items > 1 and any("uniqueItems" in part for part in case):
            if not prefix and (values := self._few_values(items, max_items)) is not None:
                length = min(len(values), max_items)
                for order in (
                    permutations([{"const": value} for value in values], length) if min_items <= length else ()
                ):
                    spend(OBJECT_BYTES * length)
                    yield _Option({"type": "array", "prefixItems": list(order), "minItems": min_items, "items": False})
                return
            self._is_exact = False
        schema = {"type": "array", "prefixItems": prefix, "items": items, "minItems": min_items}
        needed = prefix[:min_items] + [items] * (min_items > len(prefix))
        yield _Option(schema | ({"maxItems": max_items} if max_items < _MAX_ITEMS else {}), [[each] for each in needed])

    def _few_values(self, items: _Position, max_items: int) -> list[object] | None:
        """Returns the values that an item can have, if a grammar can list every order of them."""
        values: dict[Hashable, object] = {}
        for case in self._cases.of_all(items.schemas):
            listed, containers = listed_values(case), possible_types(case) & {"array", "object"}
            if containers and (listed is None or containers & set(map(type_of, listed.values()))):
                return None
            for schema in self._scalars(case):
                if "enum" not in schema:
                    return None
                values |= {value_key(value): value for value in schema["enum"]}
        if len(values) > _MAX_ORDERS or math.perm(len(values), min(len(values), max_items)) > _MAX_ORDERS:
            return None
        return None if is_simplifying() else list(values.values())

    def _objects(self, case: Case) -> Iterator[_Option]:
        if any(part.get("unevaluatedProperties", True) is not True for part in case):
            self._is_exact = False
        required = dict.fromkeys(name for part in case for name in part.get("required", ()))
        required |= dict.fromkeys(part[TAG] for part in case if TAG in part)
        key_schemas = [part["propertyNames"] for part in case if "propertyNames" in part]
        key_cases = self._cases.of_all([_STRING, *key_schemas])
        self._is_exact &= not any(INEXACT in part for each in key_cases for part in each)
        key_rules = [(listed_values(each), self._string_rules(each)) for each in key_cases]
        listed_keys = [key for listed, _ in key_rules for key in (listed or {}).values() if isinstance(key, str)]
        properties = {}
        for name in property_names(case) | dict.fromkeys(listed_keys) | required:
            spend(OBJECT_BYTES + 8 * (len(case) + len(key_rules)))
            is_allowed = any(
                (listed is None or value_key(name) in listed) and rules.allows(name) for listed, rules in key_rules
            )
            properties[name] = self._position(self._property_schemas(case, name) if is_allowed else [False])
        by_pattern, additional = self._unlisted(
            case, list(properties), [rules for listed, rules in key_rules if listed is None and rules.schema]
        )
        schema = {"type": "object", "patternProperties": by_pattern, "additionalProperties": additional}
        yield from self._with_counts(case, schema, properties, list(required))

    def _matches(self, pattern: str, name: str) -> bool:
        return self._string_rules(({"pattern": pattern},)).allows(name)

    def _property_schemas(self, case: Case, name: str) -> Iterator[Subschema]:
        for part in case:
            schemas = [each for key, each in part.get("patternProperties", {}).items() if self._matches(key, name)]
            if name in part.get("properties", ()):
                schemas.insert(0, part["properties"][name])
            yield from schemas or [part.get("additionalProperties", True)]

    def _unlisted(
        self, case: Case, names: list[str], key_rules: list[StringRules]
    ) -> tuple[dict[str, _Position], _Position]:
        """Returns `patternProperties` and `additionalProperties` for the keys other than `names`.

        A key must fit one of `key_rules`. llguidance needs patterns that do not overlap, and that match no listed name.
        """
        nothing = self._position([False])
        by_pattern, additional = {}, nothing
        patterns = list(dict.fromkeys(key for part in case for key in part.get("patternProperties", ())))
        try:
            for terms, matched in self._key_classes(patterns, self._key_terms(key_rules)) if key_rules else ():
                position = self._position(_unlisted_schemas(case, matched))
                if not matched and all(term.negated for term in terms):
                    additional = position
                    continue
                overlap = [
                    name
                    for name in names
                    if any(rules.allows(name) for rules in key_rules)
                    and all(self._matches(key, name) for key in matched)
                ]
                keys = restrict_to_alphabet(intersection([*terms, other_than(overlap)] if overlap else terms))
                if keys != NOTHING:
                    by_pattern[write_pattern(whole(keys))] = position
        except TooCostlyError:
            self._is_exact = False
            return {}, self._position([] if patterns else _unlisted_schemas(case, frozenset()))
        return by_pattern, additional

    def _key_terms(self, key_rules: list[StringRules]) -> list[Term]:
        """Returns the conditions that `propertyNames` puts on unlisted keys."""
        if not all(rules.with_length for rules in key_rules):
            return []
        expressions = []
        for rules in key_rules:
            try:
                expressions.append(intersection([Term(whole(each)) for each in rules.with_length]))
            except TooCostlyError:
                self._is_exact = False
                expressions.append(rules.with_length[0])
        return [Term(whole(Choice(expressions)))]

    def _key_classes(self, patterns: list[str], terms: list[Term]) -> list[_KeyClass]:
        if len(patterns) >= _MAX_KEY_CLASSES and not terms and not is_simplifying():
            # So many patterns fit only if no two overlap. llguidance tests that, and refuses the schema otherwise.
            alone = [_KeyClass([Term(parse_pattern(text))], frozenset([text])) for text in patterns]
            return [*alone, _KeyClass([], frozenset())]
        classes = [_KeyClass(terms, frozenset())]
        for text in patterns:
            pattern, refined = parse_pattern(text), []
            for each in classes:
                inside = _KeyClass([*each.terms, Term(pattern)], each.patterns | {text})
                outside = _KeyClass([*each.terms, Term(pattern, negated=True)], each.patterns)
                if not each.terms:
                    refined += [inside, outside]
                elif Automaton(inside.terms).is_empty():
                    refined.append(each)
                else:
                    refined += [_without_needless_terms(inside), outside]
            if len(classes := refined) > _MAX_KEY_CLASSES:
                raise TooCostlyError
        return classes

    def _with_counts(
        self, case: Case, schema: Schema, properties: dict[str, _Position], required: list[str]
    ) -> Iterator[_Option]:
        """Yields the options for an object. llguidance counts only unlisted keys, so optional ones are spelled out."""
        min_count = max((part.get("minProperties", 0) for part in case), default=0)
        max_count = min((part["maxProperties"] for part in case if "maxProperties" in part), default=None)
        unlisted = [*schema["patternProperties"].values(), schema["additionalProperties"]]
        is_closed = all(False in position.schemas for position in unlisted)
        if is_closed and max_count is not None and max_count >= len(properties):
            max_count = None

        def option(present: list[str], others_allowed: bool, min_unlisted: int = 0) -> _Option:
            spend(OBJECT_BYTES + 16 * len(properties))
            needs = [[properties[name]] for name in present] + [unlisted] * (min_unlisted > 0)
            shown = (
                properties if others_allowed else dict.fromkeys(properties, False) | {n: properties[n] for n in present}
            )
            counts = {} if others_allowed else {"minProperties": min_count, "maxProperties": max_count}
            counts = {keyword: count for keyword, count in counts.items() if count is not None}
            # A grammar cannot stop the model from repeating an unlisted key, which then counts only once.
            self._is_exact &= min_unlisted <= 1 or is_closed
            return _Option(schema | {"properties": shown, "required": present} | counts, needs)

        if max_count is not None and max(min_count, len(required)) > max_count:
            return
        required_names = set(required)
        optional = [name for name in properties if name not in required_names]
        missing = max(min_count - len(required), 0)
        sizes = range(min(missing if max_count is None else max_count - len(required), len(optional)) + 1)
        if is_closed:
            sizes = sizes[missing:]
        if len(sizes) > _MAX_KEY_SETS or sum(math.comb(len(optional), size) for size in sizes) > _MAX_KEY_SETS:
            self._is_exact = False
            yield option(required, others_allowed=True)
            return
        for size in sizes:
            for chosen in combinations(optional, size):
                yield option([*required, *chosen], max_count is None and size == missing, missing - size)


def _without_needless_terms(key_class: _KeyClass) -> _KeyClass:
    """Leaves out the negated terms that the others imply, because a lone pattern needs no automaton."""
    wanted = [term for term in key_class.terms if not term.negated]
    with suppress(TooCostlyError):
        unwanted = [term for term in key_class.terms if term.negated]
        needed = [term for term in unwanted if not Automaton([*wanted, Term(term.pattern)]).is_empty()]
        return _KeyClass(wanted + needed, key_class.patterns)
    return key_class


def _unlisted_schemas(case: Case, matched: frozenset[str]) -> Iterator[Subschema]:
    """Yields the schemas for the value of an unlisted key that matches exactly the patterns in `matched`."""
    for part in case:
        schemas = [each for key, each in part.get("patternProperties", {}).items() if key in matched]
        yield from schemas or [part.get("additionalProperties", True)]
    if not matched and not any("additionalProperties" in part for part in case):
        yield from (part.get("unevaluatedProperties", True) for part in case)


def _remove_dead_ends(positions: list[_Position]) -> None:
    """Finds the positions that some finite value fits, and removes the options that need any other position."""
    unmet = {option: set(range(len(option.needs))) for position in positions for option in position.options}
    waiting: defaultdict[_Position, list[tuple[_Position, _Option, int]]] = defaultdict(list)
    for position in positions:
        for option in position.options:
            for index, candidates in enumerate(option.needs):
                for candidate in candidates:
                    waiting[candidate].append((position, option, index))
    found = [position for position in positions if any(not option.needs for option in position.options)]
    while found:
        (position := found.pop()).is_possible = True
        for parent, option, index in waiting.pop(position, ()):
            unmet[option].discard(index)
            if not unmet[option]:
                found.append(parent)
    for position in positions:
        position.options = [option for option in position.options if not unmet[option]]


def _write(root: _Position) -> Schema:
    """Returns the schema for llguidance. A position goes into `$defs` unless it is a scalar that is used once."""
    uses, reached = Counter([root]), [root]
    for position in reached:
        for child in _children(position):
            uses[child] += 1
            if uses[child] == 1:
                reached.append(child)
    names = {
        position: str(number)
        for number, position in enumerate(reached)
        if position.is_possible and position.schemas and (uses[position] > 1 or any(_children(position)))
    }

    def body(position: _Position) -> Schema:
        schemas = [reference(option.schema) for option in position.options]
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def reference(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: reference(value) for key, value in item.items()}
        if isinstance(item, list):
            return list(map(reference, item))
        if not isinstance(item, _Position):
            return item
        if item in names:
            return {"$ref": f"#/$defs/{names[item]}"}
        return item.is_possible and body(item)

    schema: Schema = reference(root)
    return schema | {"$defs": {name: body(position) for position, name in names.items()}}


def _children(position: _Position) -> Iterator[_Position]:
    for option in position.options:
        for value in option.schema.values():
            members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            yield from (member for member in members if isinstance(member, _Position))
