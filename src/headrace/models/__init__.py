"""Architectures over `Ops`, and the checkpoints that fill them."""
