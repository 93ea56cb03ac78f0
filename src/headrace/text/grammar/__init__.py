"""Constrained decoding, which limits each sampled token to those that a grammar allows.

`compiler` compiles grammars on background threads. Every dialect is first parsed into the nodes of `tree`, by `schema`,
`regex`, `ebnf`, `lark_reader`, `tags` or `tools`. `lark` writes that tree in llguidance's input language, and `trial`
compiles it once in a subprocess to check that this is safe. `matcher` then compiles it in the server, and computes each
request's token masks. `value_checks` validates finished JSON values, if their schema asks for more than a grammar can
enforce.
"""
