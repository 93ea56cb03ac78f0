"""Wire protocols. Translation only."""
