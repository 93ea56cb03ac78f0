"""Constrained decoding. Every grammar dialect is parsed into one tree, which llguidance turns into token masks."""
