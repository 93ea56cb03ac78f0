"""Quantised checkpoints in safetensors, as the libraries that make them lay them out."""
