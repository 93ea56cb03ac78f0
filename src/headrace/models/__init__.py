"""Model definitions, written against `Ops`, and the code that loads checkpoints into them."""
