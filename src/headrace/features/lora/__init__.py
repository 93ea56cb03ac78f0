"""Loads and unloads PEFT adapters."""
