"""GGUF files as checkpoints: found, checked, and presented under transformers' names."""
