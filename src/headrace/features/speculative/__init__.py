"""Speculative decoding: a step verifies draft tokens, and so can yield several tokens. The output never changes."""
