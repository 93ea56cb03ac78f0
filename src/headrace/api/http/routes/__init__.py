"""The handlers, with one package for each API dialect. Each module registers its own in a `Routes` table."""
