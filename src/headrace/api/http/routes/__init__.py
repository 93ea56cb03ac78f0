"""The HTTP handlers, with one package for each API dialect. Each module lists its handlers in a `Routes` table."""
