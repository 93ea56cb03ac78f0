"""Benchmarks. `make bench` runs `compare`, and each other one runs as `python -m benchmarks.NAME`."""
