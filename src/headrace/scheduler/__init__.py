"""The continuous batching scheduler, which decides what each step computes. Does no I/O, and is given its clock."""
