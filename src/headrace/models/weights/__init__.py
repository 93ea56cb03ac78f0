"""Reads named tensors, converts them to their storage format, and loads them into a backend."""
