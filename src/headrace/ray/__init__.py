"""Runs Headrace on a Ray cluster. This package needs the `ray` extra.

`serve` puts the HTTP API behind Ray Serve, and `data` runs offline batches in a Ray Data pipeline.
"""
