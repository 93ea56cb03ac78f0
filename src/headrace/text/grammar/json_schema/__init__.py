"""Rewrites a JSON Schema into the part of JSON Schema that llguidance enforces reliably.

`normal_form` validates a schema, and gives each of its keywords one spelling. `cases` removes the combinators, such as
`allOf` and `not`. `lowering` builds the new schema from those cases, with the help of `strings` and `numbers`. Where a
keyword cannot be expressed, the new schema allows too much, and `checker` validates each finished value instead.

`patterns`, `automaton` and `formats` handle the regular expressions that describe strings.
"""
