"""Updates the weights of a running engine, and releases its memory for a trainer."""
