"""Headrace on a Ray cluster: the `ray` extra. `serve` puts workers behind Ray Serve, and `data` runs batches."""
