"""Generates random JSON Schemas. Their names and values come from small pools, so that keywords often interact."""

NAMES = ["a", "b", "ab", "é"]
VALUES = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "a b", "7", [], [1], [1, "a"], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = [
    *("^a", "b", "^[ab]*$", r"^\d+$", "^.{2}$", "^a$|^b", r"\bb", r"a\B", "^(?!a)", "^(?=.*b)[a-c]+$", "(?<!a)b"),
    *(r"^(.)\1$", "(?<=ab)c", r"^[\x00-\x08]$", "(^|,)a", "^(?:a(?!a)|b)+$"),
]
KEY_PATTERNS = ["^a", "b", "^c+d", "^(?!a)"]
BOUNDS = [-10, -1.5, 0, 0.25, 1, 2, 7, 100, 1e20]
DEFINITIONS = ["x", "y"]


def generate(rng):
    definitions = {name: _schema(rng, 2, []) for name in DEFINITIONS}
    return {"allOf": [_schema(rng, 3, DEFINITIONS)], "$defs": definitions}


def _schema(rng, depth, references):
    """`references` has the definitions that may be used in place. A member of a value may use any, and so recurse."""
    if rng.random() < 0.05:
        return rng.random() < 0.7
    if references and rng.random() < 0.15:
        return {"$ref": f"#/$defs/{rng.choice(references)}"}
    kind = rng.choice(["string", "number", "enum", *["array", "object", "object", "logic"] * (depth > 0)])
    keywords = _keywords(rng, kind, depth, references)
    schema = {key: keywords[key]() for key in rng.sample(sorted(keywords), min(rng.randint(1, 3), len(keywords)))}
    if kind in TYPES and rng.random() < 0.8:
        schema["type"] = "integer" if kind == "number" and rng.random() < 0.5 else kind
    if depth and rng.random() < 0.2:
        logic = _keywords(rng, "logic", depth, references)
        schema[key] = logic[key := rng.choice(sorted(logic))]()
    if "if" in schema:
        schema[rng.choice(["then", "else"])] = _schema(rng, depth - 1, references)
    return schema


def _keywords(rng, kind, depth, references):
    def member():
        return _schema(rng, depth - 1, DEFINITIONS)

    def same():
        return _schema(rng, depth - 1, references)

    def count():
        return rng.randint(0, 3)

    def some(pool):
        return rng.sample(pool, rng.randint(1, 3))

    def bound():
        return rng.choice(BOUNDS)

    return {
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "number": {
            **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
            "multipleOf": lambda: rng.choice([0.25, 0.1, 1, 2, 3, 7]),
        },
        "enum": rng.choice(
            [{"enum": lambda: some(VALUES)}, {"const": lambda: rng.choice(VALUES)}, {"type": lambda: some(TYPES)}]
        ),
        "array": {
            **dict.fromkeys(["minItems", "maxItems"], count),
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], member),
            "prefixItems": lambda: [member() for _ in some(NAMES)],
            "uniqueItems": lambda: True,
        },
        "object": {
            **dict.fromkeys(["minProperties", "maxProperties"], count),
            **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], member),
            "properties": lambda: {name: member() for name in some(NAMES)},
            "patternProperties": lambda: {pattern: member() for pattern in some(KEY_PATTERNS)},
            "required": lambda: some(NAMES),
            "propertyNames": lambda: rng.choice([{"enum": some(NAMES)}, _schema(rng, 0, []), {"maxLength": count()}]),
            "dependentRequired": lambda: {rng.choice(NAMES): some(NAMES)},
            "dependentSchemas": lambda: {rng.choice(NAMES): same()},
        },
        "logic": {
            **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same() for _ in some(NAMES)]),
            **dict.fromkeys(["not", "if"], same),
        },
    }[kind]
