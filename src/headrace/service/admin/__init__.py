"""Calls that change the server: weights, LoRA adapters and profiling."""
