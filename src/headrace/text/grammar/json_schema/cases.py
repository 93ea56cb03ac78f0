"""Removes a schema's combinators, by listing the cases in which a value satisfies it (its disjunctive normal form).

A *case* is a tuple of schemas, its *parts*, all of which the value must satisfy. Whoever reads a part ignores the
combinators in it, such as `$ref`, `allOf` and `not`, because the other parts stand for them. Subschemas for properties
and items are left as they are.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Final, NamedTuple

from headrace.text.grammar.budget import OBJECT_BYTES, TooCostlyError, spend, spend_steps
from headrace.text.grammar.json_schema.formats import FORMAT_PATTERNS
from headrace.text.schemas import JSON_TYPES, Schema, type_of

Case = tuple[Schema, ...]
Subschema = Schema | bool

# The keywords that only the parts made here have.
EXCLUDED: Final = "excluded"  # a list of scalars that the value must not be
NOT_PATTERN: Final = "notPattern"  # a pattern that a string must not match
# A property that tells the branches of a `oneOf` apart. It must be written, even if the schema does not require it.
TAG: Final = "tag"
INEXACT: Final = "inexact"  # says that the case allows more than the schema does

_MAX_COMBINED: Final = 64  # the cases that may result from combining two lists of them
_MAX_PER_BRANCH: Final = 16  # the cases that may result from keeping one branch of a `oneOf` out of the others

# For each keyword that is a bound: the type that it applies to, the opposite bound, and what to add to its value.
_OPPOSITE_BOUNDS: Final = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
# The keywords that apply a schema to many members, with the type of each. Their opposite cannot be expressed.
_WITHOUT_OPPOSITE: Final = {
    **dict.fromkeys(("items", "prefixItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"), "object"),
}


class _Option(NamedTuple):
    """One case of one branch of a `oneOf`."""

    branch: int
    case: Case


class Cases:
    """Lists the cases of the subschemas of one document, which is in normal form.

    Results are cached by the identity of each subschema. The same subschema therefore always yields the same parts,
    which is how the caller recognises recursion.
    """

    def __init__(self, document: Schema) -> None:
        self._definitions = document.get("$defs", {})
        self._cases: dict[int, tuple[Schema, list[Case]]] = {}  # Keeping the schema stops its `id()` from being reused.
        self._opposites: dict[int, tuple[Schema, Schema]] = {}

    def of_all(self, schemas: Iterable[Subschema]) -> list[Case]:
        cases: list[Case] = [()]
        for schema in schemas:
            cases = _combine(cases, self._of(schema))
        return cases

    def target(self, schema: Subschema) -> Subschema:
        """Follows a schema that is only a `$ref`, and returns any other unchanged."""
        return self._referenced(schema) if isinstance(schema, dict) and schema.keys() == {"$ref"} else schema

    def _referenced(self, schema: Schema) -> Subschema:
        target: Subschema = self._definitions[schema["$ref"].removeprefix("#/$defs/")]
        return target

    def _of(self, schema: Subschema) -> list[Case]:
        if isinstance(schema, bool):
            return [()] if schema else []
        if id(schema) not in self._cases:
            self._cases[id(schema)] = schema, []  # A schema that is defined by itself gains no case from that.
            cases: list[Case] = [()]
            for factor in self._factors(schema):
                cases = _combine(cases, factor)
            self._cases[id(schema)] = schema, cases
        return self._cases[id(schema)][1]

    def _factors(self, schema: Schema) -> Iterator[list[Case]]:
        """Yields lists of cases. A value satisfies the schema if it fits one case of each list.

        The lists follow the order of the keywords, which decides the order of an object's properties.
        """
        if "properties" not in schema:
            yield [(schema,)]
        for key, value in schema.items():
            match key:
                case "properties":
                    yield [(schema,)]
                case "$ref":
                    yield self._of(self._referenced(schema))
                case "allOf":
                    yield from map(self._of, value)
                case "anyOf":
                    yield [case for branch in value for case in self._of(branch)]
                case "oneOf":
                    yield self._one_of(value, schema.get("discriminator", {}).get("propertyName"))
        if "not" in schema:
            yield self._of(self._opposite(schema["not"]))
        if "if" in schema and ("then" in schema or "else" in schema):
            yield [
                *self.of_all([schema["if"], schema.get("then", True)]),
                *self.of_all([self._opposite(schema["if"]), schema.get("else", True)]),
            ]
        for name, then in _dependencies(schema):
            yield [({"properties": {name: False}},), *self.of_all([{"type": "object", "required": [name]}, then])]

    def _opposite(self, schema: Subschema) -> Subschema:
        """Returns a schema for the values that do not satisfy `schema`."""
        if isinstance(schema, bool):
            return not schema
        if id(schema) not in self._opposites:
            branches = [branch for key, value in schema.items() for branch in self._violations(key, value, schema)]
            spend(OBJECT_BYTES * len(branches))
            # A branch that allows every value of a type makes the other branches for that type redundant.
            covered = {branch["type"]: branch for branch in branches if branch.keys() == {"type", INEXACT}}
            kept = [each for each in branches if not isinstance(each.get("type"), str) or each["type"] not in covered]
            self._opposites[id(schema)] = schema, {"anyOf": [*kept, *covered.values()]}
        return self._opposites[id(schema)][1]

    def _violations(self, key: str, value: Any, schema: Schema) -> Iterator[Schema]:
        """Yields a schema for each way in which a value can break one keyword."""
        match key:
            case "type":
                allowed = possible_types(({"type": value},))
                if "integer" in allowed and "number" not in allowed:
                    yield {"type": "number", INEXACT: True}  # No keyword asks for a fraction.
                    allowed.add("number")
                yield {"type": [name for name in JSON_TYPES if name not in allowed]}
            case "enum":
                containers = {type_of(each) for each in value} & {"array", "object"}
                yield {"type": [name for name in JSON_TYPES if name not in containers], EXCLUDED: value}
                yield from ({"type": name, INEXACT: True} for name in sorted(containers))
            case "pattern" | "format":
                yield {"type": "string", NOT_PATTERN: value if key == "pattern" else FORMAT_PATTERNS[value]}
            case "required":
                yield from ({"type": "object", "properties": {name: False}} for name in value)
            case "properties":
                for name, each in value.items():
                    if each not in (True, {}):
                        yield {"type": "object", "required": [name], "properties": {name: {"not": each}}}
            case "dependentRequired" | "dependentSchemas":
                yield from ({"type": "object", "required": [name], "not": then} for name, then in _dependencies(schema))
            case "$ref":
                yield {"not": self._referenced(schema)}
            case "not":
                yield {"allOf": [value]}
            case "allOf":
                yield from ({"not": each} for each in value)
            case "anyOf":
                yield {"allOf": [{"not": each} for each in value]}
            case "oneOf":
                yield {INEXACT: True}
            case "if":
                yield {"allOf": [value, {"not": schema.get("then", True)}]}
                yield {"allOf": [{"not": value}, {"not": schema.get("else", True)}]}
            case _ if key in _OPPOSITE_BOUNDS:
                kind, opposite, shift = _OPPOSITE_BOUNDS[key]
                if not shift or value + shift >= 0:
                    yield {"type": kind, opposite: value + shift}
            case "multipleOf":
                yield {"type": "number", INEXACT: True}
            case "contains" | "uniqueItems":
                yield {"type": "array", INEXACT: True}
            case _ if key in _WITHOUT_OPPOSITE and value not in (True, {}):
                yield {"type": _WITHOUT_OPPOSITE[key], INEXACT: True}

    def _one_of(self, branches: list[Subschema], discriminator: str | None) -> list[Case]:
        options = [_Option(index, case) for index, branch in enumerate(branches) for case in self._of(branch)]
        if discriminator is not None:
            options = [
                _Option(index, (*case, {TAG: discriminator}) if discriminator in property_names(case) else case)
                for index, case in options
            ]
        cases: list[Case] = []
        kinds = [_kinds(option.case) for option in options]
        for kind in JSON_TYPES:
            fitting = (option for option, possible in zip(options, kinds, strict=True) if kind in possible)
            cases += self._separate([_Option(index, (*case, {"type": kind})) for index, case in fitting], branches)
        return cases

    def _separate(self, options: list[_Option], branches: list[Subschema]) -> list[Case]:
        """Narrows the options, which are all for one type, so that none has a value that fits another branch."""
        if len({option.branch for option in options}) <= 1:
            return [option.case for option in options]
        try:
            is_object = possible_types(options[0].case) == {"object"}
            for name in property_names(options[0].case) if is_object else [None]:
                if (groups := self._group_by_value(options, name)) is not None:
                    return [case for group in groups for case in self._separate(group, branches)]
            spend_steps(4 * len(options) ** 2)
        except TooCostlyError:
            return [(*option.case, {INEXACT: True}) for option in options]
        cases: list[Case] = []
        for index, case in options:
            others = {each.branch for each in options if not (is_object and _keys_conflict(case, each.case))} - {index}
            cases += self._excluding(case, [branches[other] for other in sorted(others)])
        return cases

    def _excluding(self, case: Case, others: list[Subschema]) -> list[Case]:
        """Narrows a case to the values that satisfy none of `others`, if a few exact cases can express that."""
        narrowed = [case]
        for other in others:
            narrowed = _combine(narrowed, self._of(self._opposite(other)))
            if len(narrowed) > _MAX_PER_BRANCH or any(INEXACT in part for each in narrowed for part in each):
                return [(*case, {INEXACT: True})]
        return narrowed

    def _group_by_value(self, options: list[_Option], name: str | None) -> list[list[_Option]] | None:
        """Groups the options by the values that they list for a property, or with no `name` for the whole value.

        Returns None unless every option lists its values, and every group is smaller than `options`.
        """
        owners: defaultdict[Hashable, list[int]] = defaultdict(list)
        values: dict[Hashable, object] = {}
        for number, (_, case) in enumerate(options):
            spend_steps(1)
            if name is not None:
                # The property's own cases are not listed, because it may refer back to this `oneOf`.
                schemas = (self.target(part.get("properties", {}).get(name, True)) for part in case)
                case = tuple(each for each in schemas if isinstance(each, dict))
            if (listed := listed_values(case)) is None:
                return None
            for key, value in listed.items():
                owners[key].append(number)
                values[key] = value
        shared: defaultdict[tuple[int, ...], list[object]] = defaultdict(list)
        for key, numbers in owners.items():
            shared[tuple(numbers)].append(values[key])
        if any(len(numbers) == len(options) for numbers in shared):
            return None
        groups = []
        for members, enum in shared.items():
            part: Schema = {"enum": enum} if name is None else {"properties": {name: {"enum": enum}}, TAG: name}
            groups.append([_Option(options[number].branch, (*options[number].case, part)) for number in members])
        return groups


def possible_types(case: Case) -> set[str]:
    """Returns the types that the case's `type` keywords allow. With "number", the set also has "integer"."""
    types = set(JSON_TYPES)
    for part in case:
        if (named := part.get("type")) is not None:
            names = [named] if isinstance(named, str) else named
            types &= {*names, "integer"} if "number" in names else set(names)
    return types


def listed_values(case: Case) -> dict[Hashable, Any] | None:
    """Returns the values that every `enum` of the case lists, by their `value_key`. None if there is no `enum`."""
    values = None
    for part in case:
        if "enum" in part:
            spend(32 * len(part["enum"]))
            listed = {value_key(value): value for value in part["enum"]}
            values = listed if values is None else {key: value for key, value in values.items() if key in listed}
    return values


def property_names(case: Case) -> dict[str, None]:
    """Returns the names in the case's `properties`, as an ordered set."""
    return dict.fromkeys(name for part in case for name in part.get("properties", ()))


def value_key(value: object) -> Hashable:
    """Returns a key that is equal for equal JSON values. In JSON, 1 equals 1.0 but not `true`."""
    if isinstance(value, list):
        return "array", tuple(map(value_key, value))
    if isinstance(value, dict):
        return "object", frozenset((name, value_key(each)) for name, each in value.items())
    return isinstance(value, bool), value


def _kinds(case: Case) -> set[str]:
    """Returns the types that a value of the case can have, where an integer counts as a "number"."""
    types, listed = possible_types(case), listed_values(case)
    kinds = [types] if listed is None else [types, set(map(type_of, listed.values()))]
    return set.intersection(*({"number" if name == "integer" else name for name in names} for names in kinds))


def _combine(first: list[Case], second: list[Case]) -> list[Case]:
    """Returns the cases that fit one of each list. If they would be too many, the shorter list is ignored."""
    longer = max(first, second, key=len)
    if len(first) * len(second) <= max(len(longer), 4 * _MAX_COMBINED):
        combined = []
        for left in first:
            for right in second:
                spend(8 * (len(left) + len(right)))
                if possible_types(case := tuple({id(part): part for part in left + right}.values())):
                    combined.append(case)
        if len(combined) <= max(len(longer), _MAX_COMBINED):
            return combined
    return [(*case, {INEXACT: True}) for case in longer]


def _dependencies(schema: Schema) -> Iterator[tuple[str, Subschema]]:
    """Yields each property whose presence makes a further schema apply to the object, with that schema."""
    yield from ((name, {"required": names}) for name, names in schema.get("dependentRequired", {}).items())
    yield from schema.get("dependentSchemas", {}).items()


def _keys_conflict(first: Case, second: Case) -> bool:
    """Returns whether one of the cases requires a key that the other forbids."""
    return any(
        name not in closed.get("properties", ())
        for requiring, forbidding in ((first, second), (second, first))
        for closed in forbidding
        if closed.get("additionalProperties") is False and "patternProperties" not in closed
        for part in requiring
        for name in part.get("required", ())
    )
