"""Loads and unloads LoRA adapters in PEFT's format."""
