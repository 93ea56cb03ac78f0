"""A streaming chat in a terminal."""
