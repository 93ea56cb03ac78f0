"""Constrained decoding. Each dialect is read into one kind of tree, which llguidance turns into token masks."""
