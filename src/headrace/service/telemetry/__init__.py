"""Per-request statistics, logs and traces."""
