"""Gathers the engine's output for each sample, and turns it into replies."""
