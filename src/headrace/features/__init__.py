"""Optional features that plug into the engine. None imports another."""
