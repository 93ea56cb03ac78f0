"""Turns text and images into the token ids that the engine takes."""
