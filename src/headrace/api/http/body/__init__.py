"""Receives, decompresses and parses request bodies, without stalling the event loop."""
