"""Finds and validates GGUF checkpoints, and presents them under transformers' names."""
