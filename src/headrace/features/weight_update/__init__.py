"""Changes the weights of a running engine, and lends its memory to a trainer."""
