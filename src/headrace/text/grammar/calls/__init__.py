"""Derives the grammar of tool calls from the description of a chat format.

`forms` builds the calls, and `arguments` picks the builder for the syntax of their arguments. llguidance enforces a
schema only on JSON, so the builders for other syntaxes translate the parts of a schema that `shapes` and `strings`
understand. They write any other value as JSON, or else the whole arguments as one JSON object. The parser reads both.
"""
