"""Writes reply bodies: JSON of any size, and server-sent events."""
